import pytest

from benchmarks import growth


@pytest.mark.full
def test_every_input_is_read(monkeypatch, capsys):
    small = {name: (make, 2) for name, (make, _) in growth.CASES.items()}
    monkeypatch.setattr(growth, "CASES", small)
    growth.main()
    output = capsys.readouterr().out
    assert [name for name in small if f"| {name} | 20 |" not in output] == []
