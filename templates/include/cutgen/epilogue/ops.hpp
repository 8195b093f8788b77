// The functions of the epilogue language. They also compile for the host, where tests compare them with numpy.
// Each one's error must stay within what cutgen/epilogue/ops.py states for it.
#pragma once

#include <math.h>

#include <cutgen/core/types.hpp>

namespace cutgen::op {

#ifdef __CUDA_ARCH__
// Each is one instruction. The special-function unit turns results below 2^-126 into zero.
CUTGEN_FN float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

CUTGEN_FN float log2_approx(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

CUTGEN_FN float rcp_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

CUTGEN_FN float tanh_approx(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fminf and fmaxf, these pass a NaN on, as numpy and PyTorch do.
CUTGEN_FN float min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

CUTGEN_FN float max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

CUTGEN_FN float rsqrt(float x) { return rsqrtf(x); }
#else
CUTGEN_FN float exp2_approx(float x) { return exp2f(x); }
CUTGEN_FN float log2_approx(float x) { return log2f(x); }
CUTGEN_FN float rcp_approx(float x) { return 1.0f / x; }
CUTGEN_FN float tanh_approx(float x) { return tanhf(x); }
CUTGEN_FN float min(float a, float b) { return a < b || a != a ? a : b; }
CUTGEN_FN float max(float a, float b) { return a > b || a != a ? a : b; }
CUTGEN_FN float rsqrt(float x) { return 1.0f / sqrtf(x); }
#endif

CUTGEN_FN float where(float condition, float yes, float no) { return condition != 0.0f ? yes : no; }
CUTGEN_FN float clamp(float x, float low, float high) { return min(max(x, low), high); }
CUTGEN_FN float abs(float x) { return fabsf(x); }
CUTGEN_FN float exp(float x) { return expf(x); }
CUTGEN_FN float log(float x) { return logf(x); }
CUTGEN_FN float sqrt(float x) { return sqrtf(x); }
CUTGEN_FN float sin(float x) { return sinf(x); }
CUTGEN_FN float cos(float x) { return cosf(x); }
CUTGEN_FN float tanh(float x) { return tanhf(x); }
CUTGEN_FN float relu(float x) { return max(x, 0.0f); }
CUTGEN_FN float leaky_relu(float x, float slope) { return x >= 0.0f ? x : x * slope; }

// The exponent is a small whole constant, so the loop folds away.
CUTGEN_FN float power(float x, float exponent) {
  float product = x;
  for (int i = 1; i < int(exponent); ++i) product *= x;
  return product;
}

CUTGEN_FN float sigmoid(float x) { return rcp_approx(1.0f + exp2_approx(-1.442695041f * x)); }
CUTGEN_FN float silu(float x) { return x * sigmoid(x); }

// (1 + tanh(u)) / 2 is sigmoid(2u). That form keeps its relative accuracy for negative x, where 1 + tanh(u) cancels.
CUTGEN_FN float gelu_tanh(float x) {
  return x * rcp_approx(1.0f + exp2_approx(x * fmaf(x * x, -0.1029432396f, -2.302208198f)));
}

// x * Phi(x) is relu(x) - t * Phi(-t) with t = |x|, which cancels nowhere. Past 16 the second term is zero in fp32.
CUTGEN_FN float gelu(float x) {
  float const t = min(fabsf(x), 16.0f);
  return fmaf(-0.5f * t, erfcf(0.7071067812f * t), relu(x));
}

// The same for 16-bit outputs, with a minimax polynomial for log2 Phi(-t).
// The relative error is below 2^-13 for x > -5.3, which is all that fp16 can hold, and below 2^-10 beyond.
CUTGEN_FN float gelu_16bit(float x) {
  float const t = min(fabsf(x), 16.0f);
  float p = 3.310050361e-08f;
  p = fmaf(p, t, -2.052319234e-06f);
  p = fmaf(p, t, 5.451000102e-05f);
  p = fmaf(p, t, -8.208088955e-04f);
  p = fmaf(p, t, 7.883269958e-03f);
  p = fmaf(p, t, -5.229658907e-02f);
  p = fmaf(p, t, -4.604453573e-01f);
  p = fmaf(p, t, -1.150464054e+00f);
  p = fmaf(p, t, -1.0f);
  return fmaf(-t, exp2_approx(p), relu(x));
}

}  // namespace cutgen::op
