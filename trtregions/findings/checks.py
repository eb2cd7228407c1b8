"""Runs every check on an engine, built or predicted. Each reports only what its kernels show."""

import dataclasses

from trtregions.findings import attention, extra_kernels, tensors, wasted
from trtregions.findings.lookups import homes
from trtregions.findings.sites import Site
from trtregions.match.attribution import Attribution

# Causes come before their symptoms: a kernel that one check explains, later ones leave alone.
_CHECKS = (
    attention.unfused_attention,
    wasted.wasted_qdq,
    extra_kernels.broken_fusions,
    tensors.unquantized_residuals,
    tensors.several_scales,
    tensors.float_outputs,
    tensors.convs_that_write_float,
    extra_kernels.standalone_qdq,
    extra_kernels.copies,
    tensors.misaligned_channels,
    wasted.transposed_weights,
)
_SYMPTOMS = frozenset({"conv-writes-float", "standalone-qdq", "extra-copy"})


def placement_sites(attribution: Attribution) -> list[Site]:
    sites: list[Site] = []
    explained: set[int] = set()
    for check in _CHECKS:
        found = [
            based
            for site in check(attribution)
            # A float pool is a cause of its own, even after a convolution whose skip is float.
            if site.code not in _SYMPTOMS
            or site.cause == "pool"
            or explained.isdisjoint(k.id for k in site.kernels)
            if (based := _with_basis(attribution, site))
        ]
        explained.update(kernel.id for site in found for kernel in site.kernels)
        sites += found
    return sites


def _with_basis(attribution: Attribution, site: Site) -> Site | None:
    """None where it rests on a prediction that no source supports."""
    layers = [kernel.layer for kernel in (*site.kernels, *homes(attribution, site.nodes))]
    if site.basis == "graph":
        return site
    if any(layer.is_unknown for layer in layers):
        return None
    is_predicted = any(layer.basis == "predicted" for layer in layers)
    return dataclasses.replace(site, basis="predicted") if is_predicted else site
