// The activations, in fp32. They are chosen at run time, so that one compiled kernel serves them all.

// In the order of fused_vendor.core.activations.ACTIVATIONS.
enum { NONE, GELU, GELU_TANH, QUICK_GELU, SILU, RELU, ACTIVATIONS_HERE };
// OpenCL C has no static_assert.
typedef char an_activation_has_no_branch_in_activate[ACTIVATIONS_HERE == ACTIVATION_COUNT ? 1 : -1];

INLINE Pack activate(Pack x, int activation) {
  if (activation == NONE) return x;
  if (activation == RELU) return x < 0.0f ? (Pack)0.0f : x;  // fmax would turn NaN into 0
  if (activation == GELU) return 0.5f * x * (1.0f + erf(0.70710678119f * x));
  // The others are x * sigmoid(logit).
  Pack logit = x;
  if (activation == GELU_TANH) logit *= x * x * 0.0713548162726f + 1.59576912161f;
  if (activation == QUICK_GELU) logit *= 1.702f;
  return x / (1.0f + exp(-logit));
}
