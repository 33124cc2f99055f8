import jax

from fsbench.utils import compilation_cache


def test_programs_are_unloaded_only_for_a_pair_past_the_limit(monkeypatch):
    monkeypatch.setattr(compilation_cache, "_MAX_LOADED_PAIR_COUNT", 2)
    monkeypatch.setattr(compilation_cache, "_LOADED_PAIRS", set())
    traced_pairs = []
    function = jax.jit(lambda: traced_pairs.append(pair_name))
    for pair_name in "abacb":
        compilation_cache.limit_loaded_programs(pair_name)
        function()
    assert traced_pairs == ["a", "c"]
