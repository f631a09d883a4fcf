"""What the guest runs. One process does it all, since importing torch takes minutes there."""

import json
import platform
import shutil
import sys
from pathlib import Path

from guest.boot_files import DRIVE, EXCHANGE
from guest.discovery import Discovery
from guest.report import Report


def main(parts):
    report, exchange, model = Report(), Path(EXCHANGE), None
    print(f"Linux {platform.release()}")
    if (exchange / "model").exists():
        with report.section("Importing torch and transformers"):
            import offload.api  # noqa: F401

            # 9p has no direct reads.
            model = shutil.copytree(exchange / "model", Path(DRIVE, "model"))
    with report.section("Discovery"):
        Discovery(report, exchange / "recordings", model).check_all()
    if "binding" in parts:
        from guest.binding import check_binding

        check_binding(report)
    if model:
        from guest.models import check_models

        check_models(report, model, parts)
    if "probe" in parts:
        from guest.probing import check_probe

        check_probe(report, model)
    result = {"passed": report.passed, "failed": report.failed}
    (exchange / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1:])
