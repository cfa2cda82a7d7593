"""The compiled functions of Transformer Engine 2.5 that the recipes call, written in torch.

Each has the name and the positional arguments of its original in `transformer_engine_torch`. Like the originals, they
compute in fp32 and round once.
"""

import torch


class DType:
    kFloat32, kFloat16, kBFloat16 = torch.float32, torch.float16, torch.bfloat16
    kByte, kInt32, kFloat8E4M3, kFloat8E5M2 = torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2


def generic_gemm(
    a, transpose_a, b, transpose_b, out, quantizer, out_dtype, bias, bias_dtype, gelu, gelu_input, is_backward,
    workspace, workspace_size, accumulate, split_accumulator, **overlap,
):  # fmt: skip
    """cuBLAS is column-major, so in torch's terms this is b @ a."""
    assert quantizer is None, "FP8 is not rehearsed"
    assert not gelu, "megatron-core applies the activation itself"
    left, right, bias_gradient = b.float(), a.float(), None
    if transpose_b:  # the weight's gradient, summed over all tokens
        left, right = left.flatten(0, -2).t(), right.flatten(0, -2)
        if is_backward and bias is not None:
            bias_gradient = left.sum(1).to(b.dtype)
    product = left @ (right.t() if transpose_a else right)
    if bias is not None and not is_backward:
        product += bias
    if out is None:
        return product.to(out_dtype or b.dtype), bias_gradient, None, None
    product = product.view_as(out)
    return out.copy_(out + product if accumulate else product), bias_gradient, None, None


def rmsnorm_fwd(x, weight, epsilon, out, quantizer, out_dtype, sm_margin, zero_centered):
    scale = (x.float().square().mean(-1) + epsilon).rsqrt()
    return (x.float() * scale[..., None] * (weight.float() + zero_centered)).to(out_dtype), None, scale


def layernorm_fwd(x, weight, bias, epsilon, out, quantizer, out_dtype, sm_margin, zero_centered):
    mean = x.float().mean(-1)
    centered = x.float() - mean[..., None]
    normalized, _, scale = rmsnorm_fwd(centered, weight, epsilon, out, quantizer, torch.float32, 0, zero_centered)
    return (normalized + bias).to(out_dtype), mean, scale


def rmsnorm_bwd(gradient, x, scale, weight, sm_margin, zero_centered):
    gradient, normalized = gradient.float().reshape(x.shape), x.float() * scale[..., None]
    weighted = gradient * (weight.float() + zero_centered)
    of_input = scale[..., None] * (weighted - normalized * (weighted * normalized).mean(-1, keepdim=True))
    return of_input.to(x.dtype), (gradient * normalized).sum(0).to(weight.dtype)


def layernorm_bwd(gradient, x, mean, scale, weight, sm_margin, zero_centered):
    of_centered, of_weight = rmsnorm_bwd(gradient, x.float() - mean[..., None], scale, weight, 0, zero_centered)
    of_bias = gradient.float().reshape(x.shape).sum(0)
    return (of_centered - of_centered.mean(-1, keepdim=True)).to(x.dtype), of_weight, of_bias.to(weight.dtype)


@torch.no_grad()
def multi_tensor_adam(chunk_size, overflow, tensors, rate, beta1, beta2, epsilon, step, is_adamw, is_corrected, decay):
    assert is_adamw
    assert is_corrected
    for gradient, parameter, mean, square in zip(*tensors, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + epsilon)
        parameter -= rate * (direction + decay * parameter)


def multi_tensor_l2norm(chunk_size, overflow, tensors, per_tensor):
    return torch.nn.utils.get_total_norm(tensors[0])[None], None


def multi_tensor_scale(chunk_size, overflow, tensors, factor):
    for source, target in zip(*tensors, strict=True):
        target.copy_(source * factor)


def get_fused_attn_backend(*description):
    """With no fused backend and no flash-attn, Transformer Engine takes its own unfused attention."""
    return "NVTE_Fused_Attn_Backend.NVTE_No_Backend"


def get_cudnn_version():
    return 91002


def get_cublasLt_version():
    return 120901


def get_num_cublas_streams():
    return 4
