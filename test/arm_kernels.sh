#!/bin/sh
# Tests the NEON kernels on any machine: cross-compiles them with their unit tests, and runs those
# under QEMU. Arguments go to GoogleTest.
set -eu
cd "$(dirname "$0")/.."

cxx=aarch64-linux-gnu-g++
gtest=/usr/src/googletest/googletest
out=build/arm

if ! command -v $cxx >/dev/null || ! command -v qemu-aarch64 >/dev/null || [ ! -d $gtest ]; then
  echo "$0 needs: apt-get install g++-aarch64-linux-gnu qemu-user googletest" >&2
  exit 1
fi
mkdir -p $out

# GoogleTest is most of the work, and does not change with the checkout.
for name in gtest-all gtest_main; do
  if [ ! -f $out/$name.o ]; then
    $cxx -std=c++20 -I$gtest -I$gtest/include -c $gtest/src/$name.cc -o $out/$name.tmp
    mv $out/$name.tmp $out/$name.o
  fi
done

compile() {
  $cxx -std=c++20 -Wall -Wextra -Wshadow -Werror -ffp-contract=off \
    -Iinclude -Icsrc -Itest/cpp -isystem $gtest/include -c "$@"
}
# As the release build compiles them, since the optimiser decides which instructions run.
compile -O3 -DRANKWISE_FIND_KERNEL=find_baseline csrc/kernels/loops.cpp -o $out/loops.o
compile -O3 csrc/kernels/reduce.cpp -o $out/reduce.o
compile -O1 test/cpp/kernels/reduce_test.cpp -o $out/reduce_test.o
$cxx -pthread $out/loops.o $out/reduce.o $out/reduce_test.o $out/gtest-all.o $out/gtest_main.o \
  -o $out/kernel-tests

exec qemu-aarch64 -L /usr/aarch64-linux-gnu $out/kernel-tests "$@"
