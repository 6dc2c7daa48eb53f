import json
import string
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jettag.config.loading import list_shipped_configs, read_config, read_user_config
from jettag.config.overrides import parse_overrides
from jettag.config.yaml_parser import parse_yaml
from jettag.errors import JettagError
from jettag.storage.migrations import FORMAT_VERSION, list_configs_of_version
from jettag.training.launch import load_config, resolve_config
from jettag.training.state import ExistingRun
from jettag.training.task import LaunchContext

VALID_YAML = "base: demo\ntrain:\n  learning_rate: 0.001\n  epochs: 7\n"


def resolve_for_record(name, record):
    return resolve_config(
        read_user_config(name, ["data.train=custom"]), ExistingRun(record, {}), LaunchContext()
    )


@pytest.mark.parametrize(
    "content",
    [
        VALID_YAML.encode("utf-8-sig"),
        VALID_YAML.encode("utf-16"),
        VALID_YAML.replace("\n", "\r\n").encode(),
        VALID_YAML.replace("0.001", "1e-3").encode(),
        b"base: demo\ntrain.learning_rate: 0.001\ntrain.epochs: 7\nmodel:\n",
    ],
)
def test_load_config_any_encoding_or_spelling_is_equivalent(tmp_path, content):
    (tmp_path / "custom.yaml").write_bytes(content)
    assert load_config(tmp_path / "custom.yaml") == load_config(
        "demo", ["train.learning_rate=1e-3", "train.epochs=7"]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VALID_YAML.replace("epochs", "epocs"), "Did you mean `train.epochs`"),
        (VALID_YAML.replace("7", "0"), "`train.epochs` is 0"),
        (VALID_YAML.replace("7", "yes"), "`train.epochs` is True"),
        (VALID_YAML.replace("0.001", ".nan"), "finite"),
        (VALID_YAML + "train:\n  seed: 1\n", "line 5: .*`train` is given twice"),
        (VALID_YAML.replace("  ", "\t"), "line 3: not valid YAML"),
        ("base: top-reln\n", "`data.train` is not set"),
        ("base: custom.yaml\n", "leads back"),
        ("train: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        (VALID_YAML + "train.epochs: 8\n", "`train.epochs` is given twice"),
        ("a: &a {x: 1}\nb: {<<: *a, y: 1, y: 2}\n", "`y` is given twice"),
        ("a: &a [*a]\n", "nests them"),
        ("a: " + "[" * 5000, "nests them"),
        ("", "expected `key: value`"),
        ("train: {}", "set `task`"),
    ],
)
def test_load_config_invalid_file_reports_path_and_cause(tmp_path, content, message):
    (tmp_path / "custom.yaml").write_text(content)
    with pytest.raises(JettagError, match=rf"custom\.yaml.*{message}"):
        load_config(tmp_path / "custom.yaml")


@pytest.mark.parametrize("path", ["*.h5", "jets/a: b #1.root", "[ab]*.h5", "run#2.h5"])
def test_override_path_stays_literal(path):
    assert read_config("demo", [f"data.train={path}"])["data"]["train"] == path


def test_override_zero_padded_number_is_decimal():
    assert load_config("demo", ["train.seed=010"]).train.seed == 10


@pytest.mark.parametrize("name", ["010", "1.10", "1e3", "1_000", "2024-01-31", "0x10", "1:30", "7"])
def test_load_config_numeric_file_name_stays_literal(tmp_path, name):
    (tmp_path / "custom.yaml").write_text(f"base: demo\ndata:\n  train: {name}\n  val: [{name}]\n")
    for config in (
        load_config(tmp_path / "custom.yaml"),
        load_config("demo", [f"data.train={name}", f"data.val=[{name}]"]),
    ):
        assert config.data.train == config.data.val == [name]
    assert load_config("demo", [f"distil.teacher={name}"]).distil.teacher == name


EXPRESSIONS = [
    "event % 5 != 0",
    "max(a, b) < 3",
    "X[0::3]",
    "~flag",
    "(a > 1) | (b > 2)",
    "-x",
    "a in (1, 2)",
]


@pytest.mark.parametrize("text", [*EXPRESSIONS, "'x' == name", "`odd, name` > 1", "*.h5", "it's.root"])
def test_override_expression_stays_string(text):
    tree = read_config(
        {}, [f"scalar={text}", f"list=[{text}, {text}]", f"mapping={{a: {text}, b: [{text}]}}"]
    )
    assert tree == {"scalar": text, "list": [text, text], "mapping": {"a": text, "b": [text]}}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(string.printable),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab ,:"), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True)
@given(JSON)
def test_override_json_value_round_trips(value):
    assert parse_overrides([f"key={json.dumps(value)}"]) == [("key", value)]


@settings(derandomize=True, max_examples=300)
@given(st.text("[]{}(),:'\"`\\ a1.-~#&*!_", max_size=10))
def test_override_arbitrary_text_is_parsed_or_rejected(text):
    with suppress(JettagError):
        assert list(read_config({}, [f"a.b={text}"])) == ["a"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.cuts=a > 1", "data.cuts=b > 1"],
        ["train.seed=1", "train={seed: 2}"],
        ["data.train.qcd=a", "data.train=b"],
        ["data.train=b", "data.train.qcd=a"],
        ["data.val=null", "data.val=a"],
        ["train={seed: 1, seed: 2}"],
    ],
)
def test_override_duplicate_key_is_rejected(overrides):
    with pytest.raises(JettagError, match="is given twice"):
        read_config("demo", overrides)


def test_load_config_null_resets_base_but_empty_section_does_not(tmp_path):
    (tmp_path / "base.yaml").write_text("base: demo\ndistil: {teacher: top-reln-plus}\n")
    for line, has_teacher in (("distil: null", False), ("distil:", True)):
        (tmp_path / "child.yaml").write_text(f"base: base.yaml\n{line}\n")
        assert bool(load_config(tmp_path / "child.yaml").distil) == has_teacher


def test_load_config_custom_training_data_drops_shipped_val_and_test():
    data = load_config("demo", ["data.train=custom"]).data
    assert (data.val, data.test) == (None, None)
    data = load_config({"base": "demo", "data.test": "demo:test"}, {"data.train": "custom"}).data
    assert (data.val, data.test) == (None, ["demo:test"])
    assert load_config("demo", ["data.train=demo:train"]).data.val == ["demo:val"]


def test_resolve_config_existing_run_ignores_later_defaults():
    original = load_config("demo", ["data.train=custom", "data.val=demo:val", "data.test=demo:test"])
    record = original.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
    del record["train"]["max_seconds"]  # as if a later release had added the key
    resumed = resolve_for_record("demo", record)
    assert resumed.data == original.data and resumed.train.max_seconds is None


def test_read_config_replaces_classes_but_merges_sections():
    overrides = ["data.train={qcd: c, w: d}", "data.train.z=e", "train={seed: 1}", "train.seed=1"]
    tree = read_config({"base": "demo", "data.train": {"qcd": "a", "top": "b"}}, overrides)
    assert tree["data"]["train"] == {"qcd": "c", "w": "d", "z": "e"}
    assert tree["train"] == read_config("demo")["train"] | {"seed": 1}


def test_resolve_config_v1_run_uses_archived_shipped_config():
    record = load_config(list_configs_of_version(1)["jetclass"], ["data.train=custom"]).model_dump(
        mode="json"
    )
    del record["train"]["average"]
    resumed = resolve_for_record("jetclass", record)
    assert resumed.model.name == "lorentznet" != load_config("jetclass", ["data.train=custom"]).model.name


def test_parse_yaml_converts_boolean_words_and_floats_but_not_single_letters():
    actual = parse_yaml("[yes, No, on, OFF, true, y, n, 'no', .5e3]", "test")
    assert actual == [True, False, True, False, True, "y", "n", "no", 500]


@pytest.mark.parametrize("text", ["[&a 1, &a 2]", "? [[1]]\n: 2", "%YAML 1.3\n---\na: 1", "{1: a, 01: b}"])
def test_parse_yaml_unsupported_syntax_is_rejected(text):
    with pytest.raises(JettagError, match="not valid YAML"):
        parse_yaml(text, "test")


def test_shipped_configs_do_not_set_device():
    """`start_job` selects the device before it knows which version of a shipped config applies."""
    for path in [*list_shipped_configs().values(), *list_configs_of_version(1).values()]:
        assert "device" not in read_config(path).get("compute", {}), path
