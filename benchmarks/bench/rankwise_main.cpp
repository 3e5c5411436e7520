// The benchmark on rankwise.

#include "on_rankwise.h"
#include "sweep.h"

int main(int argc, char** argv) {
  return bench::main_on_rankwise(argc, argv, [](const bench::Options& options) {
    // As under `rankwise run --bind`, the group then knows which caches its ranks share.
    if (options.pin) bench::pin_to_core(rankwise::get_local_rank());
    bench::Rankwise library{rankwise::Group()};
    return bench::sweep(library, options);
  });
}
