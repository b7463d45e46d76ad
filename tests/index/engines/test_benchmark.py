from scripts.benchmarks import searching


def test_the_benchmark_finds_the_recall_that_it_should_and_leaves_no_files(tmp_path):
    options = searching.Options(rows=12_000, dimension=16, queries=20, k=50, repeats=1, scratch=tmp_path)

    figures = searching.run(options)

    assert figures["exact"]["recall"] >= 0.999
    assert figures["ivf"]["recall"] >= figures["ivf"]["baseline_recall"] - 0.01 > 0.5
    assert not list(tmp_path.iterdir())
