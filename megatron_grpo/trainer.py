"""The training loop. Every rank runs it, at every layout."""

from megatron_grpo.config import Config
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.evaluation import is_evaluated
from megatron_grpo.session.session import Session, open_session
from megatron_grpo.telemetry.callbacks import Listener


def run_training(config: Config, world: World, started: float, listener: Listener | None = None) -> None:
    with open_session(config, world, started, listener) as session:
        if session is not None:
            _loop(session, session.config)


def _loop(run: Session, config: Config) -> None:
    step, last = run.start, config.train.steps
    if _is_due(step, config.checkpoint.export_every) and not run.was_exported(step):
        run.export(step)
    owes_evaluation = False
    if is_evaluated(step, config) and not run.was_evaluated(step):
        owes_evaluation = not run.evaluate(step)
    stop = run.stops.agree_on_reason()
    while step < last and not stop and not owes_evaluation:
        with run.profiling(step + 1):
            rollouts = run.rollouts.collect(step + 1)
            if rollouts is None:  # a stop came first
                break
            step += 1
            credited, result = run.learn(step, rollouts)
        run.record(step, credited, result)
        stop = run.stops.agree_on_reason()
        if step == last or stop or _is_due(step, config.checkpoint.every):
            run.save(step, is_last=step == last or stop is not None)
        if _is_due(step, config.checkpoint.export_every):
            run.export(step)
        if is_evaluated(step, config) and (step == last or not stop):  # a stop leaves it to the resume
            owes_evaluation = not run.evaluate(step)
    # With no checkpoint, only `finish` keeps the model.
    if step < last or (owes_evaluation and config.checkpoint.every):
        stop = stop or run.stops.agree_on_reason()
        assert stop
        run.save(step, is_last=True)
        run.stop(step, stop)
    else:
        run.finish()


def _is_due(step: int, every: int | None) -> bool:
    return step > 0 and every is not None and step % every == 0
