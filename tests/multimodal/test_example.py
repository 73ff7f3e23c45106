import runpy
from pathlib import Path

import pytest

main = runpy.run_path(str(Path(__file__).parents[2] / "examples/multimodal.py"))["main"]


def test_the_example_runs(capsys):
    main([])
    assert capsys.readouterr().out.splitlines()[:3] == [
        "sample 0: 33 tokens, 20 placeholders, 80 patches in bfloat16[1,256@data,1176]",
        "sample 1: 14 tokens, 0 placeholders",
        "sample 2: 477 tokens, 463 placeholders, 1852 patches in bfloat16[1,2048@data,1176]",
    ]


def test_the_example_names_a_missing_file(tmp_path):
    with pytest.raises(SystemExit, match=r"gone\.png.*No such file"):
        main([str(tmp_path / "gone.png")])
