"""Follows docs/ranking.md, and checks each score against the model that takes one row at a time."""

import numpy as np
import pandas as pd
import pytest

from hotrow.features.encoding.encoder import Encoding
from support.catalogues import ranker_catalogue, save_ranker, write_parquet
from support.graphs import run_original
from support.manual import DOCS, Reader, examples

EXAMPLES = examples(DOCS / "ranking.md")
TRAINING = next(n for n, example in enumerate(EXAMPLES) if "hotrow train" in example.code)
FILES = ("ml-100k.inter", "ml-100k.item", "ml-100k.user")


def test_a_converted_ranker_prints_what_the_guide_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_ranker(tmp_path).rename("ranker.onnx")
    write_parquet("catalogue.parquet", ranker_catalogue())
    with Reader() as reader:
        for example in EXAMPLES[:TRAINING]:
            reader.follow(example)
        reader.variables["client"].close()


def write_made_up_movielens(folder):
    """The same columns as the real files. Nobody likes horror, and most films have no rating."""
    random, genres = np.random.default_rng(0), ["Comedy", "Drama", "Horror", "War"]
    classes = [" ".join(random.choice(genres, random.integers(1, 3), False)) for _ in range(1682)]
    films = {
        "item_id:token": np.arange(1, 1683),
        "movie_title:token_seq": [f"Part {n % 7} of {n}" for n in range(1682)],
        "release_year:token": random.integers(1990, 1999, 1682),
        "class:token_seq": ["Comedy Drama", *classes[1:]],
    }
    users = {
        "user_id:token": np.arange(180, 200),
        "age:token": random.integers(45, 52, 20),
        "gender:token": random.choice(["M", "F"], 20),
        "occupation:token": random.choice(["writer", "artist"], 20),
        "zip_code:token": random.integers(55100, 55110, 20),
    }
    rated = random.integers(200, size=1500)
    is_horror = np.array(["Horror" in films["class:token_seq"][film] for film in rated])
    ratings = {
        "user_id:token": random.choice(users["user_id:token"], 1500),
        "item_id:token": rated + 1,
        "rating:float": random.integers(3, 6, 1500) - 2 * is_horror,
        "timestamp:float": 880_000_000 + random.permutation(1500),
    }
    for name, columns in zip(FILES, (ratings, films, users), strict=True):
        pd.DataFrame(columns).to_csv(folder / name, sep="\t", index=False)


def ranked_scores(variables):
    """Rank every film, check the scores, and return them in the order of the films."""
    films, user = variables["films"], variables["user"]
    best = variables["client"].rank(user, candidates=films.index)
    assert best.found.all() and (np.diff(best.scores) <= 0).all()
    rows = Encoding.read(variables["features"]).encode(films.reset_index().assign(**user))
    expected = run_original("build/movies.onnx", rows)["output_1"][:, 0]
    scores = pd.Series(best.scores, best.ids)[films.index].to_numpy()
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    return scores


@pytest.mark.parametrize("data", ["made up", pytest.param("real", marks=pytest.mark.slow)])
def test_every_film_is_ranked_before_and_after_a_change_of_genres(
    tmp_path, monkeypatch, request, data
):
    pytest.importorskip("tensorflow")
    monkeypatch.chdir(tmp_path)
    if data == "real":
        for name in FILES:
            (tmp_path / name).symlink_to(request.getfixturevalue("real_data") / "movielens" / name)
    else:
        write_made_up_movielens(tmp_path)
    train, serve, rank, *change = EXAMPLES[TRAINING:]
    with Reader() as reader:
        assert "the server looks up RELEASE_YEAR, CLASS, MOVIE_TITLE" in reader.run(train)
        reader.variables["features"] = tmp_path / "build" / "movies" / "features.json"
        reader.follow(serve)
        reader.follow(rank)
        before = ranked_scores(reader.variables)
        for example in change:
            reader.follow(example)
        after = ranked_scores(reader.variables)
        reader.variables["client"].close()
    assert before.std() > 0.03 and before[0] - after[0] > 0.005
    np.testing.assert_allclose(after[1:], before[1:], atol=1e-6)
