"""Runs on rows with images: their files, their replay, their resume, `check` and the report."""

import base64
import io
import json
import re
import shutil
import weakref
from pathlib import Path

import PIL.Image
import pytest

import megatron_grpo
from megatron_grpo import images
from megatron_grpo.cli.main import main
from megatron_grpo.credit.teacher import Teacher
from megatron_grpo.errors import InputError
from megatron_grpo.report import render_report
from megatron_grpo.rollout import evaluation
from megatron_grpo.rollout.groups import GroupRunner
from tests.support import FIXTURES, oracle
from tests.support.recorded import merged, read_jsonl, write_jsonl
from tests.support.runs import Run, train, write_config
from tests.support.tiny_vision import FIRST_ADDED, PICTURE_SIZES, png

PICTURES = [png(size, seed) for seed, size in enumerate(PICTURE_SIZES)]


@pytest.fixture(scope="module")
def configure(tmp_path_factory, tiny_vision_model):
    folder = tmp_path_factory.mktemp("pictures")
    for number, data in enumerate(PICTURES):
        (folder / f"{number}.png").write_bytes(data)
    rows = [{"prompt": "What?", "image": f"{number}.png", "completion": "This."} for number in range(len(PICTURES))]
    base = {
        "model": {"path": tiny_vision_model("qwen3_vl")},
        "data": {
            "train": write_jsonl(folder / "train.jsonl", [*rows, {"prompt": "Text.", "completion": "Yes."}]),
            "eval": write_jsonl(folder / "eval.jsonl", [row | {"prompt": "And?"} for row in rows]),
        },
        "rewards": [{"function": "tests.support.agents.seeing:by_width"}],
        "rollout": {"prompts_per_step": 4, "group_size": 3, "max_new_tokens": 6, "lag": 1},
        "train": {"steps": 3},
        "optimizer": {"lr": 3e-3, "eps": 1e-4},
    }
    return lambda output_dir, **sections: merged(base, {"output_dir": str(output_dir)}, sections)


@pytest.fixture(scope="module")
def run(configure, tmp_path_factory):
    return train(configure(tmp_path_factory.mktemp("images") / "run"))


def replaying(configure, folder, path, **sections):
    rollout = {"engine": "replay", "replay_path": str(path), "lag": 0}
    return merged(configure(folder, rollout=rollout, data={"eval": None}), sections)


def test_each_line_names_its_rows_picture_which_is_stored_once(run):
    assert sorted(path.read_bytes() for path in (run.folder / "rollouts" / "images").iterdir()) == sorted(PICTURES)
    files = [*run.folder.glob("rollouts/*.jsonl"), *run.folder.glob("evaluations/*/*.jsonl")]
    assert len(files) == 5
    for file in files:
        for line in read_jsonl(file):
            row = int(line["origin"].rpartition(":")[2]) - 1
            assert [(file.parent / path).read_bytes() for path in line.get("images", ())] == PICTURES[row : row + 1]
            assert int(line["reward"]) == [*PICTURE_SIZES, (0, 0)][row][0]
            runs = [run for place in line.get("image_places", ()) for run in place["runs"]]
            assert sum(stop - first for first, stop in runs) == line["prompt_ids"].count(FIRST_ADDED)
    assert (run.folder / "model" / "preprocessor_config.json").is_file()


def test_a_checkpoint_alone_resumes_with_the_groups_that_it_drew_ahead(run, configure, tmp_path):
    config = configure(tmp_path / "run")
    stopped = train(merged(config, {"train": {"time_budget": 1e-3}}))
    assert list(stopped.folder.glob("checkpoints/step-000001/images/*.png"))
    shutil.rmtree(stopped.folder / "rollouts" / "images")
    other = shutil.copytree(stopped.folder, tmp_path / "other")
    resumed = train(config)
    assert "drawn again" not in resumed.output
    resumed.assert_identical(run)
    with pytest.raises(InputError, match=r"it began with model\.vision=frozen"):
        megatron_grpo.train(configure(other, model={"vision": "trained"}))
    smaller = train(configure(other, data={"processor_kwargs": {"max_pixels": 400}}))
    assert "drawn again, because of data.processor_kwargs" in smaller.output
    assert max(line["prompt_ids"].count(FIRST_ADDED) for line in smaller.rollouts if line["step"] > 1) <= 6
    assert main(["export", str(other), str(tmp_path / "exported")]) == 0
    assert {"preprocessor_config.json", "processor_config.json"} <= {p.name for p in (tmp_path / "exported").iterdir()}


def test_a_replay_gives_the_same_weights_also_without_the_places(run, configure, tmp_path):
    foreign = shutil.copytree(run.folder / "rollouts", tmp_path / "foreign")
    for path in sorted(foreign.glob("*.jsonl"))[1:]:
        write_jsonl(path, [line | {"image_places": None} for line in read_jsonl(path)])
    replayed = train(replaying(configure, tmp_path / "run", foreign, algorithm={"importance": "token"}))
    assert oracle.worst_error(replayed.weights, run.weights)[0] < 1e-5
    assert [line.get("image_places") for line in replayed.rollouts] == [
        each.get("image_places") for each in run.rollouts
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"images": ["images/gone.png"]}, "there is no image file"),
        ({"images": [{"bytes": "a"}]}, "images must be a list of paths"),
        ({"images": []}, "0 images, but 1 image_places"),
        ({"image_places": [{"runs": [[0, 4]]}]}, "no placeholder"),
        ({"image_places": None, "prompt_ids": [1, FIRST_ADDED]}, r"its ids have \[1\]"),
        ("smaller", r"set data\.processor_kwargs as they were"),
        ("blind", "no vision tower"),
    ],
)
def test_a_replay_refuses_images_that_do_not_fit_their_line(run, configure, tiny_model, tmp_path, change, words):
    shutil.copytree(run.folder / "rollouts" / "images", tmp_path / "images")
    line = max(run.rollouts, key=lambda line: len(line["prompt_ids"])) | {"completion_ids": [5] * 6}
    sections = {
        "smaller": {"data": {"processor_kwargs": {"max_pixels": 400}}},
        "blind": {"model": {"path": tiny_model(vocab_size=270)}},
    }.get(str(change), {})
    line = {key: line[key] for key in line.keys() - {"logprobs", "loss_mask", "weight_versions"}}
    path = write_jsonl(tmp_path / "lines.jsonl", [line | ({} if sections else change)])
    config = replaying(configure, tmp_path / "run", path, algorithm={"importance": "none"}, **sections)
    with pytest.raises(InputError, match=f"lines.jsonl:1: .*{words}"):
        megatron_grpo.train(config)


def test_the_report_shows_the_pictures_and_does_without_a_lost_one(run, tmp_path):
    shown = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', render_report([run.folder]))
    assert {PIL.Image.open(io.BytesIO(base64.b64decode(each))).size for each in shown} >= set(PICTURE_SIZES[:3])
    copy = shutil.copytree(run.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("images"))
    assert ".png is missing or damaged" in render_report([copy])


def test_check_shows_and_decodes_the_images(configure, tmp_path, capsys):
    config = configure(tmp_path / "run")
    assert main(["check", write_config(config)]) == 0
    printed = capsys.readouterr().out
    assert "data.train: 5 of 6 rows have images, 5 in all, which take 4 to 18 placeholders each" in printed
    assert "is 16 x 16, and takes 4 placeholders" in printed
    (tmp_path / "cut.png").write_bytes(PICTURES[1][:300])
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Text."}, {"prompt": "What?", "image": "cut.png"}])
    assert main(["check", write_config(config), f"data.train={rows}"]) != 0
    assert "rows.jsonl:2: image 1 (cut.png): the image is damaged" in capsys.readouterr().err


def test_an_evaluation_holds_the_images_of_a_few_rows_at_a_time(configure, tiny_vision_model, tmp_path, monkeypatch):
    alive = []

    def counting(method):
        def counted(*arguments, **named):
            alive.append(len(images._ALIVE))
            return method(*arguments, **named)

        return counted

    rows = [{"prompt": "?", "image": base64.b64encode(png((16, 16), seed)).decode()} for seed in range(16)]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Text."}, *rows])
    sections = {"data": {"eval": rows}, "teacher": {"path": tiny_vision_model("qwen3_vl", seed=1)}}
    config = configure(tmp_path / "run", rollout={"prompts_per_step": 1, "lag": 0}, train={"steps": 1}, **sections)
    (at_once,) = megatron_grpo.evaluate(merged(config, {"output_dir": str(tmp_path / "whole")}))
    monkeypatch.setattr(images, "_ALIVE", weakref.WeakValueDictionary())
    monkeypatch.setattr(evaluation, "IMAGE_ROWS_AT_ONCE", 2)
    monkeypatch.setattr("megatron_grpo.models.vision.tower._RECENT_BYTES", 0)
    monkeypatch.setattr(GroupRunner, "start", counting(GroupRunner.start))
    monkeypatch.setattr(Teacher, "evaluate", counting(Teacher.evaluate))
    megatron_grpo.train(config)
    assert len(alive) == 2 * (9 + 9) + 1
    assert max(alive) <= 4
    assert read_jsonl(tmp_path / "run" / "eval.jsonl")[0]["teacher_kl"] == pytest.approx(
        at_once["teacher_kl"], rel=1e-4
    )


@pytest.mark.parametrize(
    ("blind", "words"), [(True, "has no vision tower"), (False, "in 16 placeholders, and .* in 4")]
)
def test_check_refuses_a_teacher_that_cannot_take_the_images(configure, tiny_model, tmp_path, capsys, blind, words):
    config = configure(tmp_path / "run")
    teacher = shutil.copytree(config["model"]["path"], tmp_path / "teacher")
    if blind:
        for name in ("config.json", "model.safetensors"):
            shutil.copy(Path(tiny_model(vocab_size=265)) / name, teacher)
    else:
        stored = json.loads((path := teacher / "preprocessor_config.json").read_text())
        path.write_text(json.dumps(stored | {"size": {"shortest_edge": 1024, "longest_edge": 2048}}))
    assert main(["check", write_config(merged(config, {"teacher": {"path": str(teacher)}}))]) != 0
    assert re.search(f"teacher.path: .*train.jsonl:1 .*{words}", capsys.readouterr().err)


def test_sft_on_two_leaders_learns_and_its_replay_agrees(configure, tmp_path):
    sft = {"algorithm": {"objective": "sft"}, "rewards": [], "rollout": {"lag": 0}}
    run = train(configure(tmp_path / "run", parallel={"data": 2}, **sft))
    before, after = read_jsonl(run.folder / "eval.jsonl")
    assert after["loss"] < before["loss"] - 0.1
    assert sum(len(line.get("images", ())) for line in run.rollouts) == 10
    replayed = train(replaying(configure, tmp_path / "again", run.folder, **sft))
    assert oracle.worst_error(replayed.weights, run.weights)[0] < 1e-4


def test_a_streamed_agent_is_trained_on_the_images_that_it_sampled_with(configure, tiny_vision_model, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "?", "image": base64.b64encode(PICTURES[0]).decode()}])
    sections = {
        "agent": {"environment": "tests.support.agents.seeing:Game", "max_turns": 3},
        "model": {"path": tiny_vision_model("gemma3", eos_token_id=tuple(range(2, 200)))},  # so that replies end
        "data": {"train": rows, "eval": None},
        "rollout": {"streaming": True, "prompts_per_step": 1},
        "train": {"steps": 2},
    }
    config = configure(tmp_path / "run", **sections)
    assert main(["check", write_config(config)]) == 0
    run = train(config)
    assert max(len(line["images"]) for line in run.rollouts) == 3
    assert run.metrics[0]["logprob_gap"] < 1e-5 < run.metrics[0]["grad_norm"]
    assert render_report([run.folder]).count("32 × 16") >= 2


@pytest.mark.parametrize("setting", [{"image_key": "picture"}, {"processor_kwargs": {"max_pixels": 400}}])
def test_a_setting_for_images_is_refused_where_there_can_be_none(live, setting):
    with pytest.raises(InputError, match="would have no effect, as the model has no vision tower"):
        megatron_grpo.train(live(data=setting))


def test_a_stored_run_with_images_resumes(tmp_path, monkeypatch):
    """Saved after step 1, with lag 1. `expected.json` is from the unbroken run."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-2-images", tmp_path / "copy"))
    megatron_grpo.train("config.yaml")
    run, expected = Run({"output_dir": "run"}), json.loads(Path("expected.json").read_text())
    assert run.column("grad_norm") == pytest.approx(expected["grad_norm"], rel=1e-4)
    assert [line["images"] for line in run.rollouts] == expected["images"]
