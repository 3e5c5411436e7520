// The benchmark on rankwise.

#include "on_rankwise.h"
#include "sweep.h"

int main(int argc, char** argv) {
  return bench::main_on_rankwise(argc, argv, [](const bench::Options& options) {
    bench::Rankwise library{rankwise::Group()};
    return bench::sweep(library, options);
  });
}
