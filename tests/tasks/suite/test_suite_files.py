import random
import re
from pathlib import Path

import pytest

from tilewright.kernels.errors import InputError
from tilewright.tasks.suite.suite import MAX_BYTES, read_suite

DEPLOY = Path(__file__).parents[3] / "deploy"
SHAPES = "op,m,n,k,rows,cols,eps,weight\nmatmul,1024,8,8,,,,2.5\nlayer_norm,,,,4,16,0.001,\n"
EXPECTED = [("matmul:m=1024,n=8,k=8", 2.5), ("layer_norm:rows=4,cols=16,eps=0.001", 1.0)]
MATMUL = 'spec = "matmul:m=8,n=8,k=8"'


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def test_the_example_suite_gives_its_schedule_and_kernels():
    suite = read_suite(DEPLOY / "suite.toml")

    assert (suite.settings.cron, suite.settings.timezone, suite.settings.time) == ("30 2 * * *", "Europe/Berlin", 14400)
    assert suite.settings.store == str(DEPLOY / "store")
    assert [(job.name, job.threads, job.weight, job.workload.constants) for job in suite.jobs] == [
        (None, 1, 4, ()),
        (None, 2, 4, ()),
        ("stem", 1, 1, (1,)),
        ("feed_forward_up", 1, 6, (1, 2)),
        ("feed_forward_down", 1, 6, (1, 2)),
        ("norm", 1, 13, ()),
        ("self_attention", 1, 6, ()),
    ]


@pytest.mark.parametrize(
    "content",
    [
        SHAPES,
        SHAPES.replace("\n", "\r\n").encode("utf-8-sig"),
        SHAPES.replace("\n", "\r"),
        SHAPES.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + SHAPES.replace(",", ";").replace(".", ","),
        ("Größen für 2026,,,\n,,,\n" + SHAPES + ",,,\n\n# the end\n").encode("cp1252"),
        SHAPES.upper().replace(",", " , "),
        SHAPES.replace("1024", '"1,024"'),
        SHAPES.replace("1024", "1.024"),
        SHAPES.replace("1024", "1\u00a0024"),
        SHAPES.replace("1024", '"1,024.00"').replace(",8", ",8.0").replace("0.001", "1.00E-03"),
        SHAPES.replace(",,,,", ",-,N/A,NaN,"),
        SHAPES.replace("layer_norm", SHAPES.splitlines()[0] + "\nLayer Norm"),
    ],
)
def test_shapes_read_the_same_however_they_were_saved(saved, content):
    jobs = read_suite(saved("shapes.csv", content)).jobs

    assert [(job.workload.name, job.weight) for job in jobs] == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n8,8,8\n", "no header line with an `op` column"),
        ("op,m,n,k\n", "lists no workloads"),
        ("title\nop,m,n,k\n\nmatmul,8,x,8\n", "line 4: matmul: n must be a whole number"),
        ("op,m,n,k\nmatmul,1.000,8,8\n", "line 2: m: '1.000' could be 1 or 1000; write 1000 or 1"),
        ("op,m,n,k,weight\nmatmul,8,8,8,1.250\n", "write 1250 or 1.2500"),
        ("op,m,n,k,weight\nmatmul,8,8,8,#N/A\n", "line 2: weight: should be a valid number"),
        ("op,m,n,k\nmatmul,8,8,8\n#REF!,4,4,4\n", "line 3: unknown operator '#REF!'"),
        ("op,m,n,k\nmatmul,1,024,8,8\n", "line 2: 5 cells under 4 columns"),
        ("op,m,n,k\n,8,8,8\n", "line 2: the `op` cell is empty"),
        ("op," + ",".join(f"note {n}" for n in range(20_000)), "line 1: 20001 columns are too many"),
        ("op,m,n,M\n", "the column 'm' appears twice"),
        ("op,n,c,h,w,kernel,strides\n", "unknown column 'strides'; did you mean 'stride'"),
        ("op,n,c,h,w,kernel,padding\n", "unknown column 'padding'; did you mean 'pad'"),
        ('op,m,n,k\nmatmul,"8,8,8\n', "check its quotes"),
        ("op,m,n,k,constants\nmatmul,8,8,8,Z\n", "line 2: the constant 'Z' does not name"),
        (b"PK\x03\x04\x81\x8d\x00\x90\x9d", "is not a text file"),
        (b"x" * (MAX_BYTES + 1), "larger than the 4 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_in_a_csv_is_named_with_its_line(saved, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_suite(saved("shapes.csv", content))


def test_a_round_extent_may_have_a_thousands_comma(saved):
    (job,) = read_suite(saved("shapes.csv", 'op,m,n,k\nmatmul,1,"32,000",8\n')).jobs

    assert job.workload.name == "matmul:m=1,n=32000,k=8"


def test_a_column_of_notes_is_passed_over_with_a_warning(saved):
    with pytest.warns(UserWarning, match="ignoring the column 'comment'"):
        (job,) = read_suite(saved("shapes.csv", 'op,m,n,k,comment\nmatmul,8,8,8,"two\nlines, too"\n')).jobs

    assert job.workload.name == "matmul:m=8,n=8,k=8"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cron = 30 2 * * *", "line 1"),
        ('store = "C:\\Users\\me"', "write a Windows path in 'single quotes'"),
        ('store = "C:\\temp\\new"', "holds '\\t'; write a Windows path in 'single quotes'"),
        ('workloads = ["a\\u0000.csv"]', "workload 1: spec: "),
        (f'workloads = ["{"long" * 99}.py:w"]', "workload 1: there is no file"),
        ('time =\u00a0"1h"', "retype any pasted no-break spaces and curly quotes, such as '\\xa0'"),
        ("time = “1h”", "curly quotes, such as '“'"),
        ('cron = "nightly"', "needs five fields"),
        ('timezone = "Europe/Berln"', "write it like 'Europe/Berlin'"),
        ('time = "soon"', "time: 'soon' is not a length of time"),
        ("trails = 5", "unknown key 'trails'; did you mean 'trials'?"),
        ("trials = true", "trials: expected a number"),
        ("trials = 1\nTrials = 2", "given twice"),
        (f"[[workloads]]\n{MATMUL}\n[[workloads]]\n{MATMUL}\nthreads = [1, 0]", "workload 2: threads: should be"),
        (f"[[workloads]]\n{MATMUL}\nweight = nan", "workload 1: weight: should be a finite number"),
        (f'[[workloads]]\n{MATMUL}\ntarget = "zenver3"', "workload 1: "),
        (f'[[workloads]]\n{MATMUL}\nspace = "absent.py:tiles"', "workload 1: there is no file"),
        ("[[workloads]]\nthreads = 1", "workload 1: the key 'spec' is missing"),
        ('workloads = ["matmull:m=8"]', "workload 1: unknown operator 'matmull'"),
        ('workloads = ["suite.toml"]', "cannot include suite.toml"),
        ('workloads = ["absent.csv"]', "workload 1: cannot read"),
    ],
)
def test_a_mistake_in_a_toml_suite_is_named_with_its_line_or_key(saved, content, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        read_suite(saved("suite.toml", content))

    assert "suite.toml" in str(raised.value) and "\n" not in str(raised.value)


def test_an_included_csv_inherits_from_its_row_and_the_suite(saved):
    saved("shapes.csv", "op,m,n,k,weight,threads\nmatmul,8,8,8,3,\nmatmul,4,4,4,,2 4\n")
    content = 'Threads = 8\nTIMEZONE = "europe/berlin"\n[[Workload]]\nspec = "shapes.csv"\nweight = 2\ndevice = "arm"'

    suite = read_suite(saved("suite.toml", content.encode("utf-16")))

    assert suite.settings.timezone == "Europe/Berlin"
    assert [(e.threads, e.weight, e.device) for e in suite.jobs] == [(8, 6, "arm"), (2, 2, "arm"), (4, 2, "arm")]


def test_a_repeated_shape_counts_once_with_both_weights(saved):
    (job,) = read_suite(saved("shapes.csv", "op,m,n,k\nmatmul,8,8,8\nmatmul,8,8,8\n")).jobs

    assert job.weight == 2


def test_a_repeat_loses_neither_its_trials_nor_its_space(saved):
    saved("spaces.py", "def one(sch): ...\ndef other(sch): ...\n")
    table = f"[[workloads]]\n{MATMUL}\n"
    rows = f'{table}{table}trials = 40\nspace = "spaces.py:one"\n{table}trials = 9\n'

    (job,) = read_suite(saved("suite.toml", rows)).jobs

    assert job.trials == 40 and job.space.endswith("spaces.py:one")
    with pytest.raises(InputError, match=r"two spaces, .*:one and .*:other"):
        read_suite(saved("suite.toml", f'{rows}{table}space = "spaces.py:other"'))


@pytest.mark.parametrize(
    "content", ["spec\nk.py:w", "workload\n k : w ", "op,m,n,k,space\nmatmul,8,8,8,k.py:w", "spec,space\nrelu:n=8,k:w"]
)
@pytest.mark.parametrize("suite", ["shapes.csv", "suite.toml"])
def test_a_csv_runs_no_code(saved, tmp_path, content, suite):
    saved("k.py", f"open({str(tmp_path / 'ran')!r}, 'w').close()\nw = None")
    saved("shapes.csv", content)
    saved("suite.toml", 'workloads = ["shapes.csv"]')

    with pytest.raises(InputError, match=r"line 2: .* names code, .* TOML suite"):
        read_suite(tmp_path / suite)

    assert not (tmp_path / "ran").exists()


def test_broken_rows_can_be_set_aside(saved):
    saved("shapes.csv", "op,m,n,k\nmatmul,0,8,8\nmatmul,4,4,4\n")
    broken = []

    suite = read_suite(saved("suite.toml", 'workloads = ["gone.py:w", "shapes.csv", "softmax:rows=2,cols=3"]'), broken)

    assert [job.workload.name for job in suite.jobs] == ["matmul:m=4,n=4,k=4", "softmax:rows=2,cols=3"]
    assert [re.search(r"workload \d|line \d", str(error))[0] for error in broken] == ["workload 1", "line 2"]


@pytest.mark.filterwarnings("ignore:.*ignoring the column")
@pytest.mark.parametrize("name", ["suite.toml", "shapes.csv"])
def test_damaged_files_give_only_input_errors(saved, name):
    saved("shapes.csv", SHAPES)
    original, rng, refused = (DEPLOY / name).read_bytes(), random.Random(0), 0
    for _ in range(200):
        damaged = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randint(0, 4)] = bytes(
                rng.choices(b"\"',;=[]{}.:-09e \n\x00\xff~", k=rng.randint(0, 3))
            )
        try:
            read_suite(saved(name, bytes(damaged)))
        except InputError:
            refused += 1

    assert 0 < refused < 200
