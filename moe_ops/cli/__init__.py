"""The `moe-ops` command. Each subcommand is the function of its name, in the module of its name."""

import argparse
import importlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import __version__
from ..contract import BACKENDS
from .demo import MODEL, PROMPT
from .workload import PRESETS

_EXTRAS = {"transformers": "hf", "accelerate": "hf", "matplotlib": "chart"}


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        if "device" in options:
            _select(options["device"])
            # transformers reads a bare `cuda` as GPU 0, and everything else reads it as the current one.
            options["device"] = str(options["device"]) if command == "demo" else options["device"].type
        if command == "hub-build":
            importlib.import_module("..hub", __name__).build(options["directory"])
            print(f"Wrote a kernel repository to {options['directory']}")
        else:
            getattr(importlib.import_module(f".{command}", __name__), command)(**options)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        sys.exit(f"moe-ops {command}: this needs {error.name}: install moe_ops with its [{_EXTRAS[error.name]}] extra")
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        sys.exit(f"moe-ops {command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be positive, but is {text}")
    return int(text)


def device(text: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", text):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or a GPU such as cuda:1, but is {text!r}")
    return torch.device(text)


def _select(device: torch.device) -> None:
    if device.type != "cuda":
        return
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        found = f"only {', '.join(f'cuda:{index}' for index in range(count))}" if count else "no GPU"
        raise ValueError(f"--device is {device}, but torch finds {found}")
    if device.index is not None:
        torch.cuda.set_device(device)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("moe-ops", description="Fused Mixture-of-Experts kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="generate text, and compare the speed with transformers' default")
    demo.add_argument("--model", default=MODEL, help="a Hub id or a folder (default: %(default)s)")
    demo.add_argument("--prompt", default=PROMPT)
    demo.add_argument("--tokens", type=positive, default=48, help="the most to generate (default: %(default)s)")
    demo.add_argument("--quantize", metavar="FORMAT", help="for the experts: int4, int8, fp8, mxfp4, nvfp4 and others")

    quantize = commands.add_parser("quantize", help="quantise a model's experts, and write it in compressed-tensors")
    quantize.add_argument("source", help="a Hub id or a folder")
    quantize.add_argument("folder", type=Path, help="where to write; it must not hold a model")
    quantize.add_argument(
        "--format",
        default="int4",
        help="int4-g32, int8, fp8, fp8-token, mxfp4, nvfp4 and others (default: %(default)s)",
    )
    quantize.add_argument(
        "--zero-point", action="store_true", help="give integers zero points: more exact, but fewer programs read them"
    )
    quantize.add_argument("--no-search", dest="search", action="store_false", help="clip nothing: faster, less exact")
    quantize.add_argument("--revision", help="a branch, tag or commit on the Hub")

    commands.add_parser("info", help="show the device and the back ends")

    bench = commands.add_parser("bench", help="time one layer beside plain PyTorch")
    tune = commands.add_parser("tune", help="search the kernels and tiles for one layer on this GPU")
    for command in (bench, tune):
        command.add_argument(
            "layer",
            nargs="?" if command is bench else None,
            default="granite-1b",
            help=f"a preset ({', '.join(PRESETS)}), experts,top_k,hidden,intermediate[,activation], "
            "or a model's Hub id, folder or config.json",
        )
        command.add_argument(
            "--format", default="bf16", help="bf16, fp16, fp32, or a format such as int4, fp8-token or int4-g32/fp16"
        )
        command.add_argument("--tokens", nargs="+", type=positive, metavar="N")
    bench.add_argument("--backend", default="auto", choices=["auto", *BACKENDS])
    bench.add_argument("--csv", type=Path, metavar="FILE")
    bench.add_argument("--chart", type=Path, metavar="FILE", help="a .png or .svg file")

    default = "cuda" if torch.cuda.is_available() else "cpu"
    for command in (demo, quantize, bench, tune):
        command.add_argument("--device", type=device, default=default, help="such as cuda:1 (default: %(default)s)")

    hub = commands.add_parser("hub-build", help="write a repository for the Hugging Face kernel hub")
    hub.add_argument("directory", type=Path)
    return parser
