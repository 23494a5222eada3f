"""The command line of `python -m understage.transformers`."""

from __future__ import annotations

import argparse
import logging
import sys
from typing import Any

from .._errors import Error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m understage.transformers",
        description="Runs a model whose experts and tables stay on disk.",
    )
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("model", help="a Hugging Face folder, or the id of a model on the Hub")
    common.add_argument(
        "--memory",
        metavar="SIZE",
        help="all that may be used, such as 8GiB (default: what is free)",
    )
    common.add_argument(
        "--mirror",
        action="append",
        metavar="PATH",
        help="a copy of the model on another drive, which shares the reads; may be repeated",
    )
    common.add_argument(
        "--prefer-resident",
        metavar="STRENGTH",
        help="light, strong or a number: generation favours the experts that are in memory, "
        "which changes the answers",
    )
    common.add_argument("--device", help="cpu, cuda or cuda:N (default: cpu)")
    common.add_argument(
        "--dtype", default="auto", choices=("auto", "bfloat16", "float16", "float32")
    )
    common.add_argument("--config", metavar="FILE", help="a TOML file with the engine's settings")
    common.add_argument(
        "--not-bit-equal",
        action="store_true",
        help="use transposed experts as stored: faster, but the last bits may differ from stock's",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    chat = commands.add_parser("chat", parents=[common], help="chat in the terminal")
    chat.add_argument("--system", metavar="TEXT", help="a system prompt")
    chat.add_argument(
        "--max-tokens", type=_positive, default=2048, metavar="N", help="the longest answer"
    )
    serve = commands.add_parser("serve", parents=[common], help="serve OpenAI's API")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on")
    serve.add_argument("--port", type=_positive, default=8000)
    serve.add_argument(
        "--parallel", type=_positive, default=1, metavar="N", help="requests that generate at once"
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _show_logs() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("understage: %(message)s"))
    logger = logging.getLogger("understage")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)


def main() -> None:
    arguments = _parser().parse_args()
    options: dict[str, Any] = {
        "memory": arguments.memory,
        "mirror": arguments.mirror,
        "prefer_resident": arguments.prefer_resident,
        "device": arguments.device,
        "dtype": arguments.dtype,
        "engine_config": arguments.config,
        "bit_equal": not arguments.not_bit_equal,
    }
    _show_logs()
    try:
        if arguments.command == "chat":
            from ._chat import chat

            chat(arguments.model, options, arguments.system, arguments.max_tokens)
        else:
            from ._serve import serve

            serve(arguments.model, options, arguments.host, arguments.port, arguments.parallel)
    except (Error, OSError) as error:
        sys.exit(f"understage: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
