"""The training loop. Every rank runs it, at every layout."""

from megatron_grpo.config import Config
from megatron_grpo.parallel.world import World
from megatron_grpo.session.session import Session, open_session


def run_training(config: Config, world: World, started: float) -> None:
    with open_session(config, world, started) as session:
        if session is not None:
            _loop(session, config)


def _loop(run: Session, config: Config) -> None:
    step, last = run.start, config.train.steps
    if step == 0 or (step == last and not run.was_evaluated(step)):  # train.steps may have been lowered to here
        run.evaluate(step)
    stop = run.stops.agreed()
    while step < last and not stop:
        step += 1
        groups = run.rollouts.collect(step)
        result = run.learn(step, groups)
        run.record(step, groups, result)
        if step == last or _is_due(step, config.eval.every):
            run.evaluate(step)
        stop = run.stops.agreed()
        if step == last or stop or _is_due(step, config.checkpoint.every):
            run.save(step, wait=step == last or stop is not None)
    if stop and step < last:
        run.stop(step, stop)
    else:
        run.finish()


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
