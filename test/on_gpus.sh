#!/usr/bin/env bash
# Runs the GPU tests, then the GPU benchmark, on this machine's GPUs: with a rank on each, and with
# two ranks on the first. It tests the wheel that is given, or else build/release. It downloads
# nothing, so python3 must have pytest, NumPy, ml_dtypes, CuPy, PyTorch and JAX.
#
# usage: on_gpus.sh [WHEEL]
set -euo pipefail
wheel=${1:+$(realpath "$1")}
cd "$(dirname "$0")/.."

export RANKWISE_BUILD_DIR=$PWD/build/release PYTHONUNBUFFERED=1
if [[ $wheel ]]; then
  RANKWISE_BUILD_DIR=$PWD/build/unpacked
  rm -rf "$RANKWISE_BUILD_DIR"
  python3 -m zipfile -e "$wheel" "$RANKWISE_BUILD_DIR/python"
  chmod +x "$RANKWISE_BUILD_DIR"/python/rankwise/rankwise-bench*
fi
export PYTHONPATH=$RANKWISE_BUILD_DIR/python${PYTHONPATH:+:$PYTHONPATH}

failed=0
python3 -m pytest --gpu -v test/python/gpu || failed=1

gpus=$(PYTHONPATH=$PYTHONPATH:test/support:test/python:test/python/gpu python3 -c \
  'import gpus; print(gpus.count_real_gpus())')
((gpus > 0)) || exit 1
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
flags=(--gpu -C all_reduce,broadcast,all_gather -f 8 -n 50 --batches 3)
echo "==> A rank on each of $gpus GPUs"
python3 -m rankwise bench --ranks "$gpus" "${flags[@]}" || failed=1
echo "==> Two ranks that take turns on one GPU, over loopback"
# NCCL lets ranks share a GPU only if it takes them for different hosts.
python3 -m rankwise run -n 2 bash -c 'NCCL_HOSTID=$RANK LOCAL_RANK=0 exec "$@"' - \
  python3 -m rankwise bench "${flags[@]}" -e 16M || failed=1
exit $failed
