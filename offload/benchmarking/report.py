"""A benchmark's result as a table."""

from typing import Any

from offload.base.sizes import format_size

_HEADINGS = (
    ("", "", "prefill", "first", "decode", "plan", "peak", "kernels", "drive", "share of"),
    ("engine", "memory", "tok/s", "token", "tok/s", "tok/s", "RSS", "GB/s", "GB/s", "limit"),
)


def format_report(result: dict[str, Any]) -> str:
    table = [*_HEADINGS, *(_cells(row) for row in result["results"] if not row["error"])]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [
        f"{result['model']}: {format_size(result['weight_bytes'])}, {result['dtype']} activations",
        f"{result['cpu']}, {result['threads']} threads, {result['kernels']}"
        + (f"; --gpu {result['gpu_budget']}" if result["gpu_budget"] else ""),
        f"Prefill of {result['prompt_tokens']} tokens; decode of {result['new_tokens']} after "
        f"{result['context']}; median of {result['repeats']}",
        "",
    ]
    for row in table:
        cells = enumerate(zip(row, widths, strict=True))
        line = "  ".join(
            cell.ljust(width) if i < 2 else cell.rjust(width) for i, (cell, width) in cells
        )
        lines.append(line.rstrip())
    for row in result["results"]:
        case = f"{row['engine']}, {row['memory']}"
        if row["peak_vram_bytes"]:
            lines.append(f"{case}, peak VRAM: {format_size(row['peak_vram_bytes'])}")
        if row["ram_hit_rate"] is not None:
            lines.append(f"{case}, experts: {describe_experts(row)}")
        if row["verdict"]:
            lines.append(f"{case}: {row['verdict']}")
        if row["busy_runs"]:
            lines.append(
                f"{case}: other programs kept up to {row['busy_cores']:.1f} cores busy, in "
                f"{row['busy_runs']} of {len(row['runs'])} runs."
            )
        if row["error"]:
            lines.append(f"{case}, failed: {row['error']}")
    if result["was_busy"]:
        lines.append(
            "\nThe machine was busy, which slows each engine by its own amount. For figures to "
            "compare, run this again when it is quiet."
        )
    has_peers = any(row["engine"] != "offload" for row in result["results"])
    if has_peers and any(row["memory"].startswith("--ram") for row in result["results"]):
        lines.append(
            "\n--ram does not stop a peer from using the page cache. --free gives equal memory."
        )
    if result["has_false_routing"]:
        lines.append(
            "\nllama-bench makes up its tokens, which choose other experts than text does. Leave "
            "out --llama-bench to give llama-cpp-python the same prompt."
        )
    return "\n".join(lines)


def describe_experts(row: dict[str, Any]) -> str:
    shares = {
        "in VRAM": row["vram_hit_rate"] or None,
        "in RAM": row["ram_hit_rate"],
        "of guesses right": row["prefetch_precision"],
        "of the time stalled": row["stalled_share"],
    }
    return ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share is not None)


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    def number(name: str, scale: float = 1) -> str:
        if row[name] is None:
            return ""
        value = row[name] / scale
        return f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    return (
        row["engine"],
        row["memory"],
        number("prefill_tokens_per_second"),
        number("first_token_seconds") + " s",
        number("tokens_per_second"),
        number("predicted_tokens_per_second"),
        format_size(row["peak_rss_bytes"]),
        number("kernel_bytes_per_second", 1e9),
        number("drive_bytes_per_second", 1e9),
        "" if row["share_of_limit"] is None else f"{row['share_of_limit']:.0%}",
    )
