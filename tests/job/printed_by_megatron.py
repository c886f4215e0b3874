"""What the installed Megatron prints and saves for some flags. Run as a script: printed_by_megatron.py JOBS.json DIR

Job N gets N.log, with the argument dump, and from 0.21 on N.yaml, its run config.
"""

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

import megatron_oracle as oracle
from megatron.training import argument_utils, arguments


def main(jobs, folder):
    print_arguments = arguments._print_args
    oracle.pretend_hopper_with_te()
    arguments._print_args = print_arguments
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    arguments.add_megatron_arguments(parser)
    for number, (argv, world_size) in enumerate(json.loads(Path(jobs).read_text())):
        os.environ["WORLD_SIZE"] = str(world_size)
        args = parser.parse_args([*argv, *oracle.RUN])
        args.rank, args.world_size = 0, world_size
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if args.use_megatron_fsdp else "1"
        with Path(folder, f"{number}.log").open("w") as log, contextlib.redirect_stdout(log):
            arguments.validate_args(args)
        if hasattr(argument_utils, "gpt_data_config_from_args"):
            config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
            config.to_yaml(f"{folder}/{number}.yaml")


if __name__ == "__main__":
    main(*sys.argv[1:])
