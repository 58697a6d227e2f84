"""Build the parts of a run in order, and offer the training loop its few verbs."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from megatron_grpo.batching.headers import Rollouts
from megatron_grpo.config import Config
from megatron_grpo.credit.assignment import assign_credit
from megatron_grpo.credit.teacher import TEACHER, Teacher
from megatron_grpo.errors import InputError
from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.learner.diagnostics import StepResult
from megatron_grpo.learner.learner import Learner
from megatron_grpo.learner.update_batch import CreditedRollouts
from megatron_grpo.outputs.best import BestChoice
from megatron_grpo.outputs.exports import Exports
from megatron_grpo.outputs.final_model import FinalModel
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.outputs.lock import locked
from megatron_grpo.outputs.profiler import tracing
from megatron_grpo.outputs.recorder import Recorder
from megatron_grpo.outputs.rollout_files import RolloutWriter, saving_completions
from megatron_grpo.parallel.heap import return_freed_memory
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.demonstrations import Demonstrations
from megatron_grpo.rollout.evaluation import Evaluator
from megatron_grpo.rollout.groups import GroupRunner
from megatron_grpo.rollout.kept_groups import MeasureGroups
from megatron_grpo.rollout.live import LiveRollouts
from megatron_grpo.rollout.replay import Replay
from megatron_grpo.rollout.source import RolloutSource
from megatron_grpo.serving.service import Serving
from megatron_grpo.session.assembly import Assembly
from megatron_grpo.session.inputs import Inputs, open_inputs
from megatron_grpo.session.resume.checkpoints import Checkpoints
from megatron_grpo.session.resume.start import Start
from megatron_grpo.session.scorable import require_scorable
from megatron_grpo.session.stops import Stops
from megatron_grpo.sync.buckets import Form, on_host, send_shards
from megatron_grpo.sync.folder import SHARD_BYTES
from megatron_grpo.telemetry.callbacks import Event, Listener

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    """Every method is collective."""

    config: Config
    ranks: Ranks
    dtype: torch.dtype
    start: int  # steps already trained
    inputs: Inputs
    folder: RunFolder
    final_model: FinalModel | None  # on the first rank
    exports: Exports | None  # likewise
    best: BestChoice | None  # likewise
    checkpoints: Checkpoints
    stops: Stops
    serving: Serving | None  # if the run samples
    runner: GroupRunner | None  # likewise, on the leaders
    rollouts: RolloutSource
    learner: Learner
    recorder: Recorder
    writer: RolloutWriter
    listener: Listener | None  # called only on the first rank

    def profiling(self, step: int) -> AbstractContextManager[None]:
        if step not in self.config.logging.profile_steps:
            return nullcontext()
        self.folder.make_way(path := self.folder.profile_file(step, self.ranks.rank))
        return tracing(path, self.ranks)

    def learn(self, step: int, rollouts: Rollouts) -> tuple[CreditedRollouts, StepResult]:
        self.checkpoints.raise_if_failed()
        with self.ranks.monitor.phase("train"):
            if self.serving and not self.config.rollout.lag:
                self.serving.free_embedded_engine()
            credited = assign_credit(rollouts, self.config, self.learner.frozen)
            result = self.learner.learn(step, credited)
            if self.ranks.device.type == "cuda":  # or the optimizer's queued step would count in the next phase
                torch.cuda.synchronize()
            return credited, result

    def record(self, step: int, credited: CreditedRollouts, result: StepResult) -> None:
        self.writer.write(step, credited.rollouts, credited.advantages.tolist())
        if metrics := self.recorder.step(step, credited.rollouts, result, self.rollouts.gather_metrics()):
            self._notify("on_step", metrics)
        if step == self.start + 1:
            self.checkpoints.prepare(step, self.learner)

    def evaluate(self, step: int) -> bool:
        """False if a stop cut it short, which leaves it to the resume."""
        if self.config.rollout.engine != "replay":
            if not self.config.rollout.streaming:  # there, weights never change under a request
                self.rollouts.wait_for_pending()
            config = self.learner.config  # with the fitted token budget
            teacher = Teacher(config, self.learner.frozen.get(TEACHER))

            def measure_at(temperature: float) -> MeasureGroups:
                return partial(teacher.evaluate, temperature=temperature, ranks=self.ranks)

            # A launch always gets past its first evaluation, and the last step is saved already.
            heeds_budget = self.start < step < config.train.steps
            results = Evaluator(
                config,
                self.ranks,
                self.inputs.task,
                self.serving,
                self.runner,
                step,
                saving=partial(saving_completions, self.folder, self.ranks, config.logging.eval_groups, step),
                measure_at=measure_at if config.teacher.is_on else None,
                policy=lambda: self.learner.policy,
                must_stop=partial(self.stops.must_leave_evaluation, heeds_budget),
            ).run()
            if results is None:
                if self.ranks.is_first:
                    logger.warning("the evaluation of step %d is given up, as the run was asked to stop", step)
                return False
            self.recorder.evaluations(results)
            self._keep_if_best(step, results)
            for result in results:
                self._notify("on_evaluation", result)
        if step == 0:
            self.recorder.start_clock()
        return True

    def was_evaluated(self, step: int) -> bool:
        return self.ranks.from_first(self.ranks.is_first and self.folder.has_evaluation(step))

    def save(self, step: int, is_last: bool) -> None:
        """Unless it is this launch's last, the checkpoint is written while training goes on. No step is saved twice."""
        if self.config.checkpoint.every is not None and step > self.checkpoints.newest_step:
            if is_last or not self.config.rollout.streaming:
                self.rollouts.wait_for_pending()
            position = self.rollouts.position()
            with self.ranks.monitor.phase("checkpoint"):
                self.checkpoints.save(step, self.learner, position, self.dtype, is_last, after=self.writer.written)

    def export(self, step: int) -> None:
        policy = self.learner.policy
        form: Form = "adapter" if policy.adapter else "merged"
        with self.ranks.monitor.phase("export"):
            buckets = policy.weights([0], SHARD_BYTES, form=form)
            if self.exports:
                self.exports.write(step, buckets, self.dtype)
            else:
                send_shards(buckets)

    def was_exported(self, step: int) -> bool:
        return self.ranks.from_first(self.ranks.is_first and step in self.folder.exports())

    def stop(self, step: int, reason: str) -> None:
        self._end_writing()
        if self.ranks.is_first:
            self.folder.clear_stop_file()
            self.folder.write_status("stopped", step, reason=reason)
            outlook = "the same command resumes" if self.config.checkpoint.every else "checkpoints are off"
            logger.warning("stopped after step %d (%s); %s", step, reason, outlook)

    def finish(self) -> None:
        steps, folder = self.config.train.steps, self.folder
        self._end_writing()
        with self.ranks.monitor.phase("export"):
            if self.serving:
                self.serving.free_embedded_engine()
            return_freed_memory()
            policy = self.learner.policy
            factors = on_host(policy.weights([0], SHARD_BYTES, form="adapter")) if policy.adapter else {}
            buckets = policy.weights([0], SHARD_BYTES) if self.config.writes_model else iter(())
            if self.final_model:
                self.final_model.write(buckets, factors, self.dtype, steps)
                folder.clear_stop_file()
                folder.write_status("finished", steps, identity=self.inputs.identity(steps))
                logger.info("finished %d steps; the %s", steps, self.final_model)
                if self.best and self.best.record:
                    logger.info("the best checkpoint is %s", self.best)
            else:
                send_shards(buckets)
        if self.serving and self.config.rollout.engine == "vllm" and self.config.vllm.urls:
            self.serving.hand_over(version=steps)  # these servers outlive the run

    def _keep_if_best(self, step: int, results: list[dict[str, Any]]) -> None:
        if problem := self.ranks.from_first(self.best and self.best.find_problem(results)):
            self.save(step, is_last=True)
            raise InputError(problem)
        record = self.best.consider(step, results) if self.best else None
        if self.ranks.from_first(record is not None):
            self.save(step, is_last=False)
        if record:
            self.checkpoints.mark_best(record)

    def _notify(self, event: Event, values: dict[str, Any]) -> None:
        if self.ranks.is_first and self.listener and self.listener(event, values):
            self.stops.request("callback")

    def _end_writing(self) -> None:
        self.writer.written.result()
        self.checkpoints.wait()
        self.recorder.close()


@contextmanager
def open_session(config: Config, world: World, started: float, listener: Listener | None) -> Iterator[Session | None]:
    """None if the run is already finished. Mistakes in the inputs surface before anything is loaded or written."""
    ranks = Ranks(world, Layout.resolve(config.parallel, world.size))
    with ExitStack() as stack:
        folder = RunFolder(config.output_dir)
        stops = Stops(ranks, folder.stop_file, config.train, started)
        stack.enter_context(stops.listening())
        with world.monitor.phase("start-up"):
            began = ranks.from_first(folder.read_ledger().began if ranks.is_first else None)
            inputs = open_inputs(config, ranks, stack, began)
            config, start = inputs.config, None
            if ranks.is_first:
                if inputs.task:
                    require_scorable(config, inputs.task)
                stack.enter_context(locked(folder.path))
                start = Start(config, folder, inputs)
            checkpoints = stack.enter_context(Checkpoints(config, ranks, folder, inputs))
            step = _find_step(start, checkpoints)
        if step is None:
            yield None
        else:
            with world.monitor.phase("load"):
                session = _build(checkpoints, start, step, stops, listener, stack)
            yield session
        ranks.barrier()  # the first rank's servers and lock stay until all are done
    ranks.close()


def _find_step(start: Start | None, checkpoints: Checkpoints) -> int | None:
    """The steps already trained, or None if the run is finished. Only the first rank has a `start`."""
    ranks = checkpoints.ranks
    if ranks.from_first(start and start.is_finished()):
        return None
    found = checkpoints.find_newest()
    if start:
        start.check(found, str(ranks.layout))
    ranks.barrier()
    return found[1].step if found else 0


def _build(
    checkpoints: Checkpoints, start: Start | None, step: int, stops: Stops, listener: Listener | None, stack: ExitStack
) -> Session:
    config, ranks, inputs, folder = checkpoints.config, checkpoints.ranks, checkpoints.inputs, checkpoints.folder
    assembly = Assembly(config, inputs.source, ranks, stack)
    dtype = assembly.dtype
    kernels = choose_kernels(config.train.kernels, ranks.device.type, dtype)
    exports = Exports(config, folder, inputs.source, start.final_model.ledger) if start else None
    if exports:
        exports.require_free(step)
    if ranks.is_first:
        logger.info("training %s in %s on %s, %s", config.model.path, dtype, ranks.device.type, ranks.layout)
        logger.info("kernels: %s", kernels.description)
        if ranks.device.type == "cuda" and config.train.kernels == "auto" and not kernels.is_triton:
            logger.warning("without Triton, training and sampling are many times slower: %s", kernels.description)
        if inputs.source.adapter:
            logger.info("LoRA: %s", inputs.source.adapter)
        if late := [number for number in config.logging.profile_steps if number > config.train.steps]:
            logger.warning("logging.profile_steps has %d, but the run ends at step %d", late[0], config.train.steps)
    serving, runner = assembly.sampling(inputs.task) if config.engine else (None, None)
    learner = assembly.learner(inputs.frozen)
    if ranks.is_first and config.train.micro_batch_tokens == "auto" and ranks.device.type == "cuda":
        logger.info("micro-batches hold up to %d tokens", learner.config.train.token_budget)
    position = checkpoints.restore(learner, dtype)
    rollouts: RolloutSource
    if serving:
        serving.connect(learner.policy.weights, learner, assembly.prober(learner, inputs.task))
    if config.rollout.engine == "replay":
        rollouts = Replay(inputs.recorded, config, ranks, position)
    elif serving and not config.is_supervised:
        rollouts = LiveRollouts(config, ranks, serving, runner, step, position, stops.grace_left)
    else:
        rollouts = Demonstrations(config, ranks, inputs.task, position)
    if start:
        start.begin(step)
    recorder = stack.enter_context(closing(Recorder(config, ranks, folder, step)))
    return Session(
        config=config,
        ranks=ranks,
        dtype=dtype,
        start=step,
        inputs=inputs,
        folder=folder,
        final_model=start.final_model if start else None,
        exports=exports,
        best=BestChoice(config, folder, inputs.task.data.eval if inputs.task else {}, inputs.stage_began)
        if start
        else None,
        checkpoints=checkpoints,
        stops=stops,
        serving=serving,
        runner=runner,
        rollouts=rollouts,
        learner=learner,
        recorder=recorder,
        listener=listener,
        writer=stack.enter_context(RolloutWriter(folder, ranks, config.logging.rollout_groups)),
    )
