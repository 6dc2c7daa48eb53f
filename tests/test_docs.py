"""Every `jettag` command and Python example of the manual runs, page by page, on small files.

Each line of a `text` block must be among what the example before it printed.
"""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import typer
from matplotlib.backends.backend_pdf import FigureCanvasPdf

import jettag
from jettag.cli import app, main
from jettag.config.yaml_parser import read_yaml
from jettag.reading.samples import SamplesConfig
from tests.deploy.weaver_models import CONFIG as WEAVER_CONFIG
from tests.experiments.test_digits import generate_dot_images, write_idx
from tests.experiments.test_photos import write_tinted_photos
from tests.reading import samples
from tests.tagging.jetset import build_columns, write_jetset

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("docs/results/*.md"))]
# These need a network, a cluster or many minutes, and are tested elsewhere. Only their options are checked.
PARSE_ONLY_COMMANDS = ("fetch", "simulate", "tables", "import-lorentznet", "import-weaver", "doctor")
SHORT_RUN_OVERRIDES = {
    "": ["train.max_seconds=0.1", "train.batch_size=16"],
    "mnist": ["data.train_size=100", "data.val_size=20"],
    "drone": ["data.train_flights=2", "data.val_flights=1", "data.test_flights=1"],
    "sp4": ["data.test_pairs=100", "data.val_pairs=100"],
}


def write_nanoaod(path, jets):
    """Write an event for each jet. A top jet has a generator top and its three quarks on its axis."""
    kinematics = jets.kinematics()
    columns = {f"FatJet_{name}": ak.singletons(kinematics[f"jet_{name}"]) for name in ("pt", "eta", "phi")}
    polar = samples.to_polar(jets)
    candidates = {f"PFCands_{name}": polar[name] for name in ("pt", "eta", "phi")}
    candidates |= {"PFCands_mass": 0 * polar["pt"], "PFCands_puppiWeight": np.ones(len(jets.p4))}
    candidates["FatJetPFCands_jetIdx"] = np.zeros(len(jets.p4), np.int32)
    candidates["FatJetPFCands_pFCandsIdx"] = np.concatenate(list(map(np.arange, jets.counts)))
    columns |= {name: samples.to_jagged(jets, values) for name, values in candidates.items()}
    particles = {"pdgId": np.where(jets.labels[:, None], [6, 5, 2, -1], 21), "status": 22}
    particles |= {name: kinematics[f"jet_{name}"][:, None] for name in ("eta", "phi")}
    for name, values in (particles | {"genPartIdxMother": [-1, 0, 0, 0]}).items():
        columns[f"GenPart_{name}"] = ak.unflatten(
            np.broadcast_to(values, (len(jets), 4)).ravel(), [4] * len(jets)
        )
    samples.write_tree(path, columns)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The directory of files and the Python variables that the examples assume."""
    directory = tmp_path_factory.mktemp("workspace")
    sample = samples.load_sample_jets(400)
    splits = {"test": sample[:200], "train": sample[200:350], "val": sample[350:]}
    jets = splits["test"]
    for name in ("top", "train", "test", "jets", "mnist", "runs", "jetset"):
        (directory / name).mkdir()
    for name, split in splits.items():
        samples.write_layout(directory, "pelican.h5", split)
        for path in (f"{name}.h5", f"top/{name}.h5"):
            shutil.copy(directory / "pelican.h5", directory / path)
    write_jetset(directory / "jetset/jets.h5", *build_columns())
    write_tinted_photos(directory / "svhn", "svhn", 2010)
    write_idx(directory / "mnist", "train", *generate_dot_images(130))

    def write_ntuple(name, jets):
        columns = samples.build_weaver_columns(jets) | {"eventNumber": np.arange(len(jets))}
        columns |= {"mc_weight": np.ones(len(jets)), "clus_d0": columns["part_charge"] * 0.1}
        columns["clus_pid"] = columns["part_pid"]
        for key, values in samples.to_polar(jets, 1000).items():
            columns[f"clus_{key.lower()}"] = columns[f"c_{key}"] = samples.to_jagged(jets, values)
        samples.write_tree(directory / name, columns)

    for name in ("jets.root", "mine.root", "jets/a.root"):
        write_ntuple(name, jets)
    for name, split in (("train_0", splits["train"]), ("val", splits["val"])):
        samples.write_weaver(directory / f"jets/{name}.parquet", split)
    write_nanoaod(directory / "nano.root", splits["train"])
    (directory / "data.yaml").write_text(json.dumps(WEAVER_CONFIG))
    write_ntuple("sideband.root", splits["train"])
    write_ntuple("signal_region.root", jets)
    for label, name in enumerate(("qcd", "matched_top")):
        for path, split in ((f"train/{name}_1.root", splits["train"]), (f"test/{name}.root", jets)):
            write_ntuple(path, split[split.labels == label])

    run = samples.get_trained_model(tmp_path_factory)
    seeds = [f"{group}seed-{seed}" for seed in range(3) for group in ("", "top-reln/", "top-lorentznet/")]
    for name in ("top", "lorentznet-0", "reln-0", "top-lorentznet-matched/seed-0", *seeds):
        shutil.copytree(run, directory / "runs" / name)
    for name in ("RUN", "RUN_A", "RUN_B", "MODEL"):
        shutil.copytree(run, directory / name)
    for name in ("lorentznet", "particlenet"):
        shutil.copy(run / "model.safetensors", directory / f"{name}.safetensors")
    jettag.predict(run, directory / "test.h5", out=directory / "theirs.csv")
    jettag.predict(run, directory / "test.h5", out=directory / "theirs.parquet")
    records = {name: samples.to_jagged(jets, values) for name, values in samples.to_cartesian(jets).items()}
    rng = np.random.default_rng(0)
    flight = {"velocities": rng.normal(size=(200, 3)), "covariances": np.tile(np.eye(3), (200, 1, 1))}
    return directory, {"padded": jets.padded(), "constituents": ak.zip(records), "jettag": jettag} | flight


def run_jettag(words):
    if words[0] in PARSE_ONLY_COMMANDS:
        typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
        return
    if words[0] == "train":
        words += [key for word, keys in SHORT_RUN_OVERRIDES.items() if word in words[1] for key in keys]
    with pytest.raises(SystemExit) as exit_info:
        main(words + ["--dry-run"] * (words[0] in ("submit", "reproduce") and "--local" not in words))
    assert exit_info.value.code == 0, words


def normalise_whitespace(text):
    return " ".join(text.split())


def iter_commands(block):
    for line in block.replace("\\\n", " ").replace("$model", "top-reln").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["jettag"] and "[key=value" not in words:
            yield words[1:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_documentation_page_examples_run_and_links_resolve(page, workspace, tmp_path, monkeypatch, capsys):
    directory, variables = workspace
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "work"))
    # Each figure is still drawn as a PNG. tests/evaluation and tests/analysis write the PDFs of all reports.
    monkeypatch.setattr(FigureCanvasPdf, "print_pdf", lambda *args, **options: None)
    text = page.read_text(encoding="utf-8")
    variables = dict(variables)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        printed = capsys.readouterr()
        if language == "text":
            assert not [
                line
                for line in block.splitlines()
                if normalise_whitespace(line) not in normalise_whitespace("".join(printed))
            ]
        elif language == "python":
            exec(block.replace('"train.max_seconds": 10', '"train.max_seconds": 0.1'), variables)
        elif language == "yaml" and "processes:" in block:
            Path("samples.yaml").write_text(block)
            SamplesConfig.model_validate(read_yaml(Path("samples.yaml")))
        elif language == "yaml":
            Path("example.yaml").write_text(block)
            run_jettag(["train", "example.yaml", "--out", "runs/example"])
        else:
            for words in iter_commands(block):
                run_jettag(words)

    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_reference_pages_match_code():
    for path, text in runpy.run_path(str(ROOT / "docs/reference/generate.py"))["render_pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make reference`."
