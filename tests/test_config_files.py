import json

import pytest

from lossscale.config import ConfigError, build_schedule, load_config

CLEAN = {"Optimizer": {"name": "SGD", "clip_norm": None, "lr": {"learning_rate": 0.0001, "warmup_epoch": 10}}}
YAML = "Optimizer:\n  name: SGD  # caf\xe9\n  clip_norm: None\n  lr:\n    learning_rate: 1e-4\n    warmup_epoch: 010\n"


def load(tmp_path, content, name="train.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(("name", "text"), [("a.yml", YAML), ("a.JSON", json.dumps(CLEAN, indent="\t"))])
def test_encodings_and_line_ends(tmp_path, encoding, name, text):
    assert load(tmp_path, text.replace("\n", "\r\n").encode(encoding), name) == CLEAN


def test_anchors_merges_quotes_and_letter_case(tmp_path):
    text = (
        "---\nbase: &base {Learning_Rate: '9', name: COSINE}\noptimizer: {lr: {<<: *base, Learning_Rate: '2'}}\n---\n"
    )
    assert build_schedule(load(tmp_path, text), 2, 1)(1) == pytest.approx(1)


def test_a_no_break_space_after_a_key(tmp_path):
    assert load(tmp_path, "Global:\n  use_amp:\xa0true\n") == {"Global": {"use_amp": True}}


def test_a_list_is_the_optimizer_section(tmp_path):
    assert load(tmp_path, "- SGD: {lr: 1}") == {"Optimizer": [{"SGD": {"lr": 1}}]}


def test_depth_32_is_allowed(tmp_path):
    for name in ("a.yaml", "a.json"):
        assert load(tmp_path, '{"a": ' * 32 + "1" + "}" * 32, name)


# At these lengths a quadratic reader would not finish.
LONG_SCALARS = {
    "digits and a letter": "1" * 500_000 + "x",
    "digits": "1" * 500_000,
    "hexadecimal": "0x" + "f" * 500_000,
    "base 60": "1:" * 250_000 + "1.5",
}


@pytest.mark.parametrize("case", LONG_SCALARS)
def test_a_long_scalar_stays_text_and_is_refused_as_a_number(tmp_path, case):
    config = load(tmp_path, f"learning_rate: {LONG_SCALARS[case]}")
    assert config == {"learning_rate": LONG_SCALARS[case]}
    with pytest.raises(ConfigError, match=r"^lr\.learning_rate: .{20,120}$"):
        build_schedule(config, 1, 1)


def test_long_numbers_in_json(tmp_path):
    text = f'{{"seed": {2**128}, "long": {"1" * 5000}, "rate": 0.5{"0" * 500_000}}}'
    assert load(tmp_path, text, "a.json") == {"seed": 2**128, "long": "1" * 5000, "rate": 0.5}


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12))
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40))
REFUSED = {
    "duplicate": ("a.yaml", "Optimizer: {lr: 1, lr: 2}", r"Optimizer\.lr is a duplicate key"),
    "duplicate in JSON": ("a.json", '{"a": [{"b": 1, "b": 2}]}', r"a\[0\]\.b is a duplicate key"),
    "code": ("a.yaml", "a: !!python/name:math.pi", "could not determine a constructor"),
    "wrong tag": ("a.yaml", "a: !!bool maybe", "cannot be read"),
    "large": ("a.yaml", "a: 1\n" + "#" * 2**20, "larger than 1 MiB"),
    "deep": ("a.yaml", "[" * 33 + "]" * 33, "nested more than 32"),
    "very deep": ("a.yaml", "[" * 100_000, "nested more than 32|nesting depth"),
    "deep JSON": ("a.json", "[" * 33 + "]" * 33, "nested more than 32"),
    "very deep JSON": ("a.json", "[" * 100_000, "nested more than 32"),
    "deep through aliases": ("a.yaml", ALIAS_TOWER, "nested more than 32"),
    "wide through aliases": ("a.yaml", ALIAS_BOMB, "aliases expand"),
    "alias of itself": ("a.yaml", "a: &a [*a]", "no finished anchor"),
    "many merges": ("a.yaml", "a:\n" + "  <<: {}\n" * 1001, "a.<< occurs over 1000 times"),
    "comment in JSON": ("a.json", '// note\n{"a": 1}', "no comments"),
    "two documents": ("a.yaml", "a: 1\n---\nb: 2", "2 documents"),
    "empty": ("a.yaml", "", "holds no keys"),
    "tab": ("a.yaml", "a:\n\tb: 1", "line 2.*\n.*not tabs"),
    "pasted": ("a.yaml", "```yaml\na: 1\n```", "Remove the ```"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(tmp_path, case):
    name, text, message = REFUSED[case]
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text, name)
