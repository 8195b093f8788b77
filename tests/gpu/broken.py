"""Kernels that really fault, hang or do nothing."""

from dataclasses import replace

from cutgen.jit.artifact import CUBIN

FAULT = ".reg .b64 a; mov.u64 a, 8; st.global.u64 [a], a; ret;"
HANG = ".reg .b64 t; .reg .pred go; spin: mov.u64 t, %globaltimer; setp.ne.u64 go, t, 0; @go bra spin; ret;"
NOTHING = "ret;"


def with_main(artifact, body):
    """The artifact with this PTX in place of its cubin, which the driver takes too."""
    ptx = f".version 8.0\n.target sm_90a\n.address_size 64\n.visible .entry cutgen_main(.param .u64 p) {{ {body} }}"
    return replace(artifact, files={**artifact.files, CUBIN: ptx.encode()})
