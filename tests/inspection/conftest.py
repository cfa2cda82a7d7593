import pytest

from tests.support.code import short_files
from tests.support.preparing import prepare, write_files

HOSTILE = "</pre><script>document.title='run'</script><img src=x onerror=alert(1)>{{ 7 * 7 }} [red]\x1b[2J\u202e\n"


@pytest.fixture(scope="session")
def folder(kit, tmp_path_factory):
    root = tmp_path_factory.mktemp("inspected")
    files = {f"d{n % 7}/f{n}.py": text for n, text in enumerate(short_files())}
    return prepare(
        root / "data",
        write_files(root / "project", files),
        "--valid-fraction=0.1",
        "--format=starcoder",
        tokenizer=kit.path,
    ).out


@pytest.fixture(scope="session")
def hostile_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("hostile")
    files = {f"<b>\x1b[31m{n}.txt": f"{n}{HOSTILE}" for n in range(9)}
    return prepare(root / "data", write_files(root / "project", files)).out
