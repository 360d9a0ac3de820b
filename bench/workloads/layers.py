"""Normalisation, activation and attention."""

from typing import Any

from bench.workloads.base import Workload, named, workload

EPSILON = 1e-5


def softmax(*shape: int) -> Workload:
    return workload(
        named("softmax", *shape),
        [shape],
        uopc=lambda _, x: x.softmax(-1),
        torch=lambda _, x: x.softmax(-1),
        jax=lambda jax, x: jax.nn.softmax(x),
    )


def layer_norm(rows: int, width: int) -> Workload:
    return workload(
        named("layernorm", rows, width),
        [(rows, width), (width,), (width,)],
        uopc=lambda _, x, weight, bias: x.layernorm(eps=EPSILON) * weight + bias,
        torch=lambda torch, x, weight, bias: torch.layer_norm(x, (width,), weight, bias, EPSILON),
        jax=lambda jax, x, weight, bias: jax.nn.standardize(x, epsilon=EPSILON) * weight + bias,
    )


def rms_norm(rows: int, width: int) -> Workload:
    def in_uopc(uopc: Any, x: Any, weight: Any) -> Any:
        return uopc.nn.RMSNorm(width, EPSILON, elementwise_affine=False)(x) * weight

    def in_jax(jax: Any, x: Any, weight: Any) -> Any:
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * weight

    return workload(
        named("rmsnorm", rows, width),
        [(rows, width), (width,)],
        uopc=in_uopc,
        torch=lambda torch, x, weight: torch.rms_norm(x, (width,), weight, EPSILON),
        jax=in_jax,
    )


def batch_norm(*image: int) -> Workload:
    """As in training: the output by the batch's statistics, and the three gradients."""
    channels = image[1]

    def in_uopc(uopc: Any, x: Any, weight: Any, bias: Any, grad: Any) -> Any:
        layer = uopc.nn.BatchNorm2d(channels, EPSILON, track_running_stats=False)
        layer.weight, layer.bias = weight, bias
        out = layer(x)
        return out, *out.gradient(x, weight, bias, gradient=grad)

    def in_torch(torch: Any, x: Any, weight: Any, bias: Any, grad: Any) -> Any:
        aten, stateless = torch.ops.aten, (None, None)
        out, *statistics = aten.native_batch_norm(x, weight, bias, *stateless, True, 0.0, EPSILON)
        return out, *aten.native_batch_norm_backward(
            grad, x, weight, *stateless, *statistics, True, EPSILON, [True] * 3
        )

    def in_jax(jax: Any, x: Any, weight: Any, bias: Any, grad: Any) -> Any:
        def layer(x: Any, weight: Any, bias: Any) -> Any:
            standard = jax.nn.standardize(x, (0, 2, 3), epsilon=EPSILON)
            return standard * weight[:, None, None] + bias[:, None, None]

        out, pull_back = jax.vjp(layer, x, weight, bias)
        return out, *pull_back(grad)

    shapes = [image, (channels,), (channels,), image]
    return workload(named("batchnorm", *image), shapes, uopc=in_uopc, torch=in_torch, jax=in_jax)


def gelu_chain(size: int) -> Workload:
    def in_torch(torch: Any, x: Any, scale: Any, shift: Any) -> Any:
        return torch.nn.functional.gelu(x * scale + shift, approximate="tanh") + x

    return workload(
        named("gelu", size),
        [(size,)] * 3,
        uopc=lambda _, x, scale, shift: (x * scale + shift).gelu() + x,
        torch=in_torch,
        jax=lambda jax, x, scale, shift: jax.nn.gelu(x * scale + shift) + x,
    )


def causal_attention(heads: int, tokens: int, width: int) -> Workload:
    def in_torch(torch: Any, q: Any, k: Any, v: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def in_jax(jax: Any, *operands: Any) -> Any:
        tokens_first = [operand.swapaxes(1, 2) for operand in operands]
        return jax.nn.dot_product_attention(*tokens_first, is_causal=True).swapaxes(1, 2)

    return workload(
        named("attention", heads, tokens, width),
        [(1, heads, tokens, width)] * 3,
        uopc=lambda _, q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
        torch=in_torch,
        jax=in_jax,
    )


WORKLOADS = [
    softmax(4096, 1024),
    layer_norm(4096, 1024),
    rms_norm(4096, 1024),
    batch_norm(32, 64, 32, 32),
    gelu_chain(1 << 22),
    causal_attention(8, 1024, 64),
]
