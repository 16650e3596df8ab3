import inspect
import re
import runpy

import pytest

import sslkit
from sslkit.config.evaluation import EvaluationConfig
from sslkit.config.schema import MoleculeRecipe, Recipe, validate_recipe
from sslkit.settings import flatten_config
from support import GRAPH_METHODS, METHODS, REPOSITORY, read_metrics


def test_the_new_method_page_runs(tmp_path, images, monkeypatch):
    page = (REPOSITORY / "docs/new-method.md").read_text()
    (tmp_path / "barlow.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    name, setting = re.search(r"sslkit pretrain (\S+) .* --set (\S+)", page).groups()
    run = sslkit.pretrain(name, images, tmp_path / "run", steps=40, set=[setting])
    assert read_metrics(run)[-1]["loss"] < 0.7 * read_metrics(run)[0]["loss"]
    assert sslkit.embed(run, images).features.std(0).min() > 0


@pytest.mark.parametrize(
    ("method", "kind"),
    [(method, Recipe) for method in METHODS] + [(name, MoleculeRecipe) for name in [*GRAPH_METHODS, "finetune"]],
)
def test_every_setting_is_documented(method, kind):
    text = "".join(page.read_text() for page in (REPOSITORY / "docs").glob("*.md"))
    settings = validate_recipe(kind, {"method": {"name": method}}).to_dict() | EvaluationConfig().model_dump()
    names = {name.rpartition(".")[2] for name in flatten_config(settings)}
    assert not {name for name in names if not re.search(rf"[`.-]{name}[` ]", text)}


def test_the_python_reference_is_current():
    generator = runpy.run_path(REPOSITORY / "docs" / "generate_reference.py")
    assert generator["REFERENCE_PATH"].read_text() == generator["render_reference"](), "Run `make reference`."


@pytest.mark.parametrize("name", [name for name in sslkit.__all__ if name.islower()])
def test_a_public_function_documents_its_parameters_result_and_errors(name):
    function = getattr(sslkit, name)
    documented = re.findall(r"(?m)^ {4}\**(\w+): ", inspect.getdoc(function).partition("Returns:")[0])
    assert set(documented) == set(inspect.signature(function).parameters)
    assert "Returns:" in function.__doc__ and "Raises:" in function.__doc__


def test_links_between_pages_resolve():
    pages = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    assert links
    for page, file_name, anchor in links:
        target = page.parent / file_name if file_name else page
        assert target.exists(), f"{page.name} links to {file_name}"
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {file_name}#{anchor}"
