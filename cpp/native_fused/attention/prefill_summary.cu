// The prefill kernel's pass over a mask, by itself, for a mask that several layers share.

#include "native_fused/attention/prefill_mask.cuh"

namespace fv::attention::prefill {

// fused_vendor/backends/native/mask_summary.py fills these in.
struct SummaryParams {
  Mask mask;
  void* summary;
  int64_t summary_bytes;
  int32_t batches, heads, queries, keys;
  int64_t run;  // a tile's queries in each head
};

void launch(const SummaryParams& given, void*, cudaStream_t stream) {
  Arguments args = {};
  Params& params = args.params;
  params.mask = given.mask, params.sequences = given.batches, params.heads = given.heads;
  params.query_rows = given.queries, params.key_rows = given.keys;
  Workspace room = {static_cast<char*>(given.summary), given.summary_bytes};
  args.run = given.run;
  args.mask = summary_for(params, args.run, room);
  launch_summary(args, stream);
}

}  // namespace fv::attention::prefill

FV_DEFINE_LIBRARY(fv::attention::prefill::SummaryParams, fv::attention::prefill::launch)
