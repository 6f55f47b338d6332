"""Helpers for the channel's unit tests."""

import argparse

import torch

from hana.cli.link_flags import add_channel_flags


def parse_channel_flags(text, **flag_options):
    parser = argparse.ArgumentParser()
    add_channel_flags(parser, **flag_options)
    return parser.parse_args(text.split())


def sample_normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.cfloat, generator=torch.Generator().manual_seed(seed))
