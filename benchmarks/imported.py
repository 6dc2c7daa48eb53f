"""Imported ParticleNet and Particle Transformer, and the general taggers, against weaver's own networks.

usage: python -m benchmarks.imported WEAVER_DIRECTORY JETS.parquet [--jets N] [--compile]
WEAVER_DIRECTORY is from `jettag fetch particlenet`, and the jets from `jettag simulate --detector cms`.
jettag is timed from the file to the scores. weaver's network gets preprocessed arrays.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import awkward as ak
import torch
from weaver.nn.model.ParticleNet import ParticleNet
from weaver.nn.model.ParticleTransformer import ParticleTransformer
from weaver.utils.data.config import DataConfig
from weaver.utils.data.preprocess import _build_new_variables
from weaver.utils.dataset import _finalize_inputs

import jettag


def measure_throughput(function, jet_count: int, repeat_count: int) -> float:
    """Return the best throughput in jets per CPU second, after one warm-up call."""
    times = []
    for _ in range(repeat_count + 1):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return jet_count / min(times[1:])


def measure_weaver_throughput(
    network, inputs: list[torch.Tensor], batch_size: int, *, sort_by_size: bool
) -> float:
    """Trim each batch to its longest jet, as weaver does. weaver itself has no `sort_by_size`."""
    counts = inputs[-1].sum((1, 2))
    batches = [
        [values[indices][..., : max(17, int(counts[indices].max()))].contiguous() for values in inputs]
        for indices in (counts.argsort() if sort_by_size else torch.arange(len(counts))).split(batch_size)
    ]
    with torch.inference_mode():
        return measure_throughput(lambda: [network(*batch) for batch in batches], len(counts), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("file")
    parser.add_argument("--jets", type=int, default=512)
    parser.add_argument("--compile", action="store_true", help="also try weaver under torch.compile")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    config = arguments.directory / "JetClass_full.yaml"
    table = ak.from_parquet(arguments.file)
    data = DataConfig.load(config, load_observers=False)
    arrays = _finalize_inputs(_build_new_variables(table[: arguments.jets], data.var_funcs), data)
    points, features, vectors, mask = (torch.tensor(arrays[f"_{name}"]) for name in data.input_names)
    blocks = [(16, (width,) * 3) for width in (64, 128, 256)]
    particlenet = ParticleNet(17, 10, blocks, [(256, 0.1)], use_fusion=False, trim=False)
    released = torch.load(arguments.directory / "ParticleNet_full.pt", "cpu", weights_only=True)
    torch.nn.ModuleDict({"mod": particlenet}).load_state_dict(released)
    networks = {
        "ParticleNet": (particlenet, [points, features, mask.bool()]),
        "ParT": (ParticleTransformer(17, 10, trim=False), [features, vectors, mask.bool()]),
    }
    print(f"{torch.backends.cpu.get_cpu_capability()}, one core; jets a second")
    with tempfile.TemporaryDirectory() as directory:
        subset_path = Path(directory, "jets.parquet")
        ak.to_parquet(table[: arguments.jets], subset_path)
        for name, (network, inputs) in networks.items():
            checkpoint = Path(directory, f"{name}.pt")
            model = checkpoint.with_suffix(".safetensors")
            torch.save(network.eval().state_dict(), checkpoint)
            jettag.import_weaver(checkpoint, config, out=model)
            throughput = measure_throughput(partial(jettag.load(model).score, subset_path), arguments.jets, 2)
            print(f"{name}, jettag: {throughput:.0f}")
            variants = {"eager": network}
            if arguments.compile:
                variants["compiled"] = torch.compile(network, dynamic=True)
            for variant, module in variants.items():
                for batch_size, is_sorted in ((1, False), (8, False), (64, False), (8, True)):
                    throughput = measure_weaver_throughput(module, inputs, batch_size, sort_by_size=is_sorted)
                    label = f"{name}, weaver, {variant}, batch {batch_size}{', sorted' * is_sorted}"
                    print(f"{label}: {throughput:.0f}", flush=True)
    for name in ("general", "general-tracks"):
        throughput = measure_throughput(partial(jettag.load(name).score, arguments.file), len(table), 1)
        print(f"{name}: {throughput:.0f}")


if __name__ == "__main__":
    main()
