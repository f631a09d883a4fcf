from dataclasses import asdict

from offload.cli import common


def plan(
    model: common.Model,
    ram: common.Ram = None,
    dtype: common.Dtype = "auto",
    ctx_size: common.CtxSize = None,
    threads: common.Threads = None,
    revision: common.Revision = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
    verbose: common.Verbose = False,
) -> None:
    """Say what would live where, and how fast it would run. Reads only the headers.

    Example: offload plan HuggingFaceTB/SmolLM2-1.7B-Instruct --ram 2GB
    """
    result = common.open_model(
        model,
        ram,
        dtype=dtype,
        ctx_size=ctx_size,
        threads=threads,
        revision=revision,
        trust_remote_code=trust_remote_code,
    ).plan()
    if as_json:
        common.emit_json(asdict(result))
    else:
        common.emit(result)
