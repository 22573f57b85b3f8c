"""The DLRM example beside logistic regression: `python -m benchmarks.click_models RATINGS`."""

import argparse
import csv
import tempfile
import zlib
from collections import Counter
from pathlib import Path

from benchmarks.launch import print_table, run_example


def write_clicks(ratings: Path, target: Path) -> None:
    """Write MovieLens ratings as Criteo's records, in time order. Over 4 stars is a click."""
    with ratings.with_name("movies.csv").open(encoding="utf-8", newline="") as file:
        movies = {each["movieId"]: each for each in csv.DictReader(file)}
    with ratings.open(encoding="utf-8", newline="") as file:
        events = sorted(csv.DictReader(file), key=lambda each: int(each["timestamp"]))
    seen, latest, lines = Counter[str](), dict[str, dict[str, str]](), []
    for event in events:
        user, movie, time = event["userId"], movies[event["movieId"]], int(event["timestamp"])
        before, genres = latest.get(user), movie["genres"].split("|")
        counts = [seen[f"user {user}"], seen[event["movieId"]], len(genres)]
        counts += [time - int(before["timestamp"])] if before else []
        texts = [user, event["movieId"], movie["title"].strip()[-6:], movie["genres"]]
        texts += [str(time // 86_400), f"{user} {genres[0]}", before["movieId"] if before else ""]
        categories = [f"{zlib.crc32(text.encode()):08x}" for text in texts + genres]
        cells = [*(counts + [""] * 13)[:13], *(categories + [""] * 26)[:26]]
        lines.append("\t".join(map(str, [int(float(event["rating"]) > 4), *cells])) + "\n")
        seen.update([f"user {user}", event["movieId"]])
        latest[user] = event
    target.write_text("".join(lines))


def main() -> None:
    """Run the example on each log with its defaults, and with more passes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="MovieLens's ratings.csv, beside movies.csv")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        write_clicks(options.ratings, clicks := Path(folder, "clicks.txt"))
        for name, source in (
            ("10,000 generated", "--records=10000"),
            ("500,000 generated", "--records=500000"),
            ("from the ratings", f"--data={clicks}"),
        ):
            for flags in ([], ["--epochs=30"]):
                found = run_example("dlrm.py", source, *flags)
                models = found, found["logistic_regression"]
                cells = [f"{each[metric]:.4f}" for metric in ("auc", "log_loss") for each in models]
                speed = f"{found['samples_per_second']:,.0f}"
                rows.append([name, "".join(flags), str(found["best_pass"]), *cells, speed])
    columns = ["AUC", "regression's", "log loss", "regression's", "samples a second"]
    print_table(["clicks", "flags", "best pass", *columns], rows)


if __name__ == "__main__":
    main()
