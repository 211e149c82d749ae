"""The reference agrees with the code, each of its examples has a test, and the manual's links lead somewhere."""

import re

import pytest
import typer
import yaml

import raypipe
from raypipe import config
from raypipe.cli.main import app
from tests import docs
from tests.support import ROOT

MANUAL = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
PAGES = sorted(path.stem for path in ROOT.glob("docs/reference/*.md") if path.stem != "performance")
SECTIONS = {section.prefix[:-1]: section for section in config.Section.__subclasses__() if section.prefix}
COMMANDS = typer.main.get_command(app).commands

# Each entry is a file of tests, and the reference's Python examples that it runs: a page, or a page's section.
RUNNERS = {
    "test_docs.py": [
        *[(page,) for page in ("python", "order", "selection", "tokenizers", "finetuning", "sources", "objectives")],
        *[("recipes", name) for name in ("torchrun", "Shifted labels", "Flex attention")],
        ("recipes", "torch.distributed.checkpoint"),
        ("trainers", "transformers' Trainer"),
    ],
    "test_recipes.py": [
        ("recipes", name)
        for name in ("accelerate", "nanoGPT's loop", "Tensor and pipeline parallelism", "Megatron's keys")
    ],
    "test_pretraining.py": [("recipes", "Context parallelism")],
    "integrations/test_lightning.py": [("trainers", "Lightning")],
    "integrations/test_trl.py": [("trainers", "TRL")],
    "titan/recipes.py": [("trainers", "torchtitan")],
    "drills/test_jobs.py": [("clusters",)],
    "sources/test_manifests.py": [("stored",)],
}


def without_code(text):
    return re.sub(r"(?s)```.*?```", "", text)


@pytest.mark.parametrize("name", SECTIONS)
def test_the_settings_and_their_defaults_are_those_of_the_code(name):
    """An item opens with its settings, and then has "(required)", a default, or neither if it is unset by default."""
    described = {}
    items = re.findall(r"(?m)^- ((?:`\w+`(?:, | and )?)+)(?: \((.*?)\))?", docs.sections("settings")[name])
    for keys, note in items:
        default = yaml.safe_load(note.removeprefix("default").strip(" `"))
        described |= dict.fromkeys(re.findall(r"\w+(?=`)", keys), default)
    expected = {}
    for key, field in SECTIONS[name].model_fields.items():
        default = "required" if field.is_required() else field.get_default(call_default_factory=True)
        expected[key] = None if default in ((), {}) else default
    assert described == expected


def test_the_commands_and_their_options_are_those_of_the_code():
    described = docs.sections("commands")
    assert "All commands but `report` take `--json`." in described.pop("")
    assert described.keys() == COMMANDS.keys()
    for name, text in described.items():
        options = {option for parameter in COMMANDS[name].params for option in parameter.opts if option[0] == "-"}
        assert set(re.findall(r"`(--?[a-z-]+)", without_code(text))) | ({"--json"} if name != "report" else set()) == (
            options
        )


def test_every_public_name_and_member_is_in_the_reference():
    words = set(re.findall(r"\w+", "".join(map(docs.reference, PAGES))))
    classes = raypipe.Pipeline, raypipe.Loader, raypipe.Batch
    members = [name for kind in classes for name in vars(kind) if not name.startswith("_")]
    assert [name for name in [*raypipe.__all__, *members] if name not in words] == []


@pytest.mark.parametrize("path", MANUAL, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere(path):
    def is_broken(link):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or not anchor:
            return not target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", without_code(target.read_text()))
        return anchor not in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = re.findall(r"]\((?!https?:)([^)\s]+)\)", without_code(path.read_text()))
    assert list(filter(is_broken, links)) == []


@pytest.mark.parametrize("page", PAGES)
def test_every_code_block_is_run_by_a_test_or_marked_as_not_run(page):
    run = docs.examples(page, language="yaml") + docs.examples(page, language="text")  # Text blocks are diagrams.
    if page == "commands":
        run += [block for block in docs.examples(page, language="sh") if re.fullmatch(r"raypipe .*\n", block)]
    for runner, parts in RUNNERS.items():
        for part in (part for part in parts if part[0] == page):
            assert f'"{part[-1]}"' in (ROOT / "tests" / runner).read_text()
            run += docs.examples(*part)
    blocks = re.findall(r"(?s)(<!-- Not run: [^\n]+ -->\n)?```\w*\n(.*?)```", docs.reference(page))
    assert [block for mark, block in blocks if not mark and block not in run] == []


@pytest.mark.parametrize("text", [block for page in PAGES for block in docs.examples(page, language="yaml")])
def test_an_example_of_settings_makes_a_pipeline(text, tmp_path, monkeypatch):
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/data.py").write_text("def fill_in_middle(record, seed):\n    return record\n")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(yaml.safe_load(docs.CONFIG) | yaml.safe_load(text)))
    (source,) = raypipe.Pipeline.from_yaml(tmp_path / "a.yaml").config.sources
    assert source.model_fields_set >= yaml.safe_load(text)["sources"][0].keys()
