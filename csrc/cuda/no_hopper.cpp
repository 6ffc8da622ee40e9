// What a build without sm_90a links in place of the Hopper kernels. The planner knows, and never chooses them.
#include <stdexcept>

#include "cuda/api.h"

namespace moe {
namespace {

[[noreturn]] void refuse() { throw std::logic_error("this extension was built without sm_90a"); }

}  // namespace

void prepare(Floats, int, Kind, Prepared, bool, Stream) { refuse(); }
void hopper_gemm(const Gemm&, const TileTable&, const sm90::Config&, Stream) { refuse(); }
void hopper_dgrad(const Dgrad&, int, Stream) { refuse(); }
void hopper_wgrad(const Wgrad&, int, Stream) { refuse(); }

}  // namespace moe
