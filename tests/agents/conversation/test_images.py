"""Images follow an episode, or a demonstration, into its requests and its rows."""

import base64
import json
from contextlib import closing

import numpy as np
import pytest

from megatron_grpo.agents.conversation.demonstrator import Demonstrator
from megatron_grpo.agents.conversation.dialogue import Chat, ConversationError, Dialogue
from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.image_files import decode
from megatron_grpo.chat.image_parts import read_parts
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import load_data
from megatron_grpo.engines.loop import BackgroundLoop
from megatron_grpo.rollout.group_scores import score_episodes
from tests.support.agents import seeing
from tests.support.agents.stage import Script, call, opening, save_seeing_chat_model, staged, trained
from tests.support.recorded import write_jsonl
from tests.support.tiny_vision import png, real_inputs, real_processor, user

SEEING = "tests.support.agents.seeing"
A, TWIN, B = png((40, 24), 0), png((40, 24), 1), png((17, 30))
ROW = {"prompt": [{"role": "user", "content": "What is it?"}], "image": base64.b64encode(seeing.file_of(16)).decode()}


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_vision_model):
    """Qwen3.5's template drops the thinking of replies before the last question."""
    names = {"keeps": "qwen3_vl", "rewrites": "qwen3_5_think"}
    return {
        key: save_seeing_chat_model(tmp_path_factory.mktemp(key), name, tiny_vision_model)
        for key, name in names.items()
    }


def widths(placed):
    return [decode(each.image).width for each in placed]


def assert_placed(codec, ids, images, strays=0):
    """Each image fills the space between a start and an end token, and `strays` other placeholders are left."""
    start, pad, end = codec.tokenizer.convert_tokens_to_ids(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"])
    for each in images:
        (run,) = each.runs
        assert list(ids[run.start - 1 : run.stop + 1]) == [start, *[pad] * (each.grid[0] * each.grid[1]), end]
    assert list(ids).count(pad) == sum(each.tokens for each in images) + strays


def converse(folder, replies, *histories, sees_images=True):
    """Each history is a function from the replies so far to the messages of the next call."""
    codec = Codec(folder, DataConfig(), sees_images=sees_images)
    script, said = Script(codec, *replies), []
    dialogue = Dialogue(Chat(codec, 99, 16384), opening(codec), script)
    with closing(BackgroundLoop()) as loop:
        for history in histories:
            said.append(loop.run(dialogue.call(history(said), None, callable_tools=None))[0].message)
    return codec, script, dialogue.attempt()


def shown(*pieces):
    return {"role": "user", **read_parts(user(*pieces)["content"])}


def test_a_sampled_placeholder_stays_a_token_between_the_images_of_one_row(models):
    histories = lambda _: [shown(A, "One")], lambda said: [shown(A, "One"), said[0], shown("Two", B, A)]
    codec, script, attempt = converse(models["keeps"], ["<|image_pad|>" * 15, "Yes."], *histories)
    (row,) = attempt.rows
    assert [each.image.data for each in row.images] == [A, B, A]
    assert [request.images for request in script.requests] == [row.images[:1], row.images]
    assert_placed(codec, np.concatenate([row.prompt_ids, row.completion_ids]), row.images, strays=15)
    assert trained(attempt) == script.sampled
    assert row.prompt_text.count("<|image_pad|>") == 1


def test_equal_ids_with_another_image_begin_another_row(models):
    histories = lambda _: [shown(A)], lambda said: [shown(TWIN), said[0], shown("Two")], lambda _: [shown(TWIN)]
    _, script, attempt = converse(models["keeps"], ["Yes."], *histories)
    assert [[each.image.data for each in row.images] for row in attempt.rows] == [[A], [TWIN], [TWIN]]
    assert script.requests[0].prompt_ids == script.requests[2].prompt_ids


def test_a_template_that_rewrites_moves_the_images(models):
    first = [shown(A, "One")]
    histories = [
        lambda _: first,
        lambda said: [*first, said[0], shown(B)],
        lambda said: [*first, said[0], shown(B), said[1], shown(TWIN)],
    ]
    codec, script, attempt = converse(models["rewrites"], ["Hmm.\n</think>\n\nYes."], *histories)
    assert [row.images for row in attempt.rows] == [request.images for request in script.requests]
    plain = {"role": "assistant", "content": "Yes."}
    real = real_inputs(real_processor(models["rewrites"]), [user(A, "One"), plain, user(B), plain, user(TWIN)])
    assert script.requests[2].prompt_ids == real["input_ids"][0].tolist()
    for row in attempt.rows:
        assert_placed(codec, row.prompt_ids, row.images)


def test_a_long_conversation_that_is_rendered_in_part_has_every_image(models):
    files = [png((16 + 8 * (turn % 3), 16), turn) for turn in range(24)]

    def history(said):
        return [each for pair in zip(map(shown, files), [*said, None], strict=False) for each in pair if each]

    codec, _, attempt = converse(models["keeps"], ["Yes."], *[history] * len(files))
    (row,) = attempt.rows
    assert [each.image.data for each in row.images] == files
    assert_placed(codec, np.concatenate([row.prompt_ids, row.completion_ids]), row.images)


def test_a_model_without_a_tower_refuses_an_image(models):
    with pytest.raises(ConversationError, match="no vision tower"):
        converse(models["keeps"], ["Yes."], lambda _: [shown(A)], sees_images=False)


def test_a_tool_returns_an_image_as_data_and_a_reward_gets_the_pictures(models, tmp_path):
    agent = {"tools": [f"{SEEING}:look"], "environment": f"{SEEING}:Camera"}
    sections = {"model": {"path": str(models["keeps"])}, "rewards": [{"function": f"{SEEING}:widths_seen"}]}
    with staged(tmp_path, agent, [ROW], **sections) as stage:
        for form in ("object", "bytes", "parts", "mcp"):
            attempt, script = stage.play(call("look", json.dumps({"form": form})), "Done.")
            (row,) = attempt.rows
            assert (widths(row.images), attempt.failures, attempt.counts.tool_failures) == ([16, 32, 24], {}, 0)
            assert row.images[2].runs[0].start > len(row.prompt_ids)
            assert_placed(stage.codec, script.requests[1].prompt_ids, script.requests[1].images)
            assert trained(attempt) == script.sampled
        prompt = stage.codec.with_read_images(stage.task.data.train[0])
        assert stage.loop.run(score_episodes(stage.task, prompt, [[attempt]], 0))[0].reward == 16_16_24
        errors = {"url": "nothing is fetched", "damaged": "damaged", "narrow": "1 x 300", "nested": "an image alone"}
        for form, words in (errors | {"hits": "A hit", "container": "sha256:0f"}).items():
            attempt, script = stage.play(call("look", json.dumps({"form": form})), "Done.")
            assert words in script.seen()
            assert (widths(attempt.rows[0].images), attempt.counts.tool_failures) == ([16, 32], form in errors)


def test_an_environment_that_reads_text_gets_and_gives_images(models, tmp_path):
    with staged(tmp_path, {"environment": f"{SEEING}:Game"}, [ROW], model={"path": str(models["keeps"])}) as stage:
        attempt, _ = stage.play("More.", "More.", "Done.")
    assert (attempt.failures, widths(attempt.rows[0].images), len(attempt.rows)) == ({}, [16, 32, 32], 1)


def test_the_three_apis_give_the_same_row(models, tmp_path):
    rows = [ROW | {"api": api} for api in ("chat", "responses", "messages")]
    with staged(tmp_path, {"function": f"{SEEING}:client"}, rows, model={"path": str(models["keeps"])}) as stage:
        attempts = [stage.play(call("look"), "Done.", row=row)[0] for row in range(3)]
    assert [(each.failures, each.reward, len(each.rows)) for each in attempts] == [({}, 1.0, 1)] * 3
    first = attempts[0].rows[0]
    assert [each.image.data for each in first.images] == [seeing.file_of(16), seeing.file_of(24)]
    for (row,) in (each.rows for each in attempts[1:]):
        assert (row.images, row.completion_ids.tolist()) == (first.images, first.completion_ids.tolist())


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_demonstration_has_the_real_processors_ids_and_teaches_only_its_replies(tiny_vision_model, tmp_path, family):
    folder, replies = tiny_vision_model(family), [{"role": "assistant", "content": text} for text in ("Red.", "No.")]
    marked = [{"role": "user", "content": "<image>Colour?"}, replies[0], {"role": "user", "content": "Is <image> too?"}]
    images = [base64.b64encode(each).decode() for each in (A, B)]
    rows = [
        {"messages": [*marked, replies[1]], "images": images},
        {"prompt": marked[:1], "completion": [*marked[1:], replies[1]], "images": images},
    ]
    codec = Codec(folder, DataConfig(), sees_images=True)
    conversation = [user(A, "Colour?"), replies[0], user("Is ", B, " too?"), replies[1]]
    real = real_inputs(real_processor(folder), conversation, opens_reply=False)["input_ids"][0]
    prompts = load_data(DataConfig(train=write_jsonl(tmp_path / "rows.jsonl", rows)), 0, for_sft=True).train
    for prompt in prompts:
        (row,) = Demonstrator(codec).rows(prompt)
        assert [*row.prompt_ids, *row.completion_ids] == real.tolist() == Demonstrator(codec).longest_row(prompt)
        assert codec.spell(row.completion_ids[row.loss_mask]) == "Red.</s>No.</s>"
        assert [each.image.data for each in row.images] == [A, B]
        places = (real == codec.image_processor.placeholder_id).nonzero()[:, 0].tolist()
        assert [place for each in row.images for place in each.places] == places
    asked = codec.with_read_images(prompts[1])  # what an evaluation samples from
    assert [each.image.data for each in codec.encode_with_images(asked)[1]] == [A]
