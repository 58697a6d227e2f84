"""Senders and the plug-in's receivers, without vLLM."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import channels
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm.board import Board, SyncFailed
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm.receiver import Receiver
from megatron_grpo.engines.vllm.transports.stream_sender import ServerWorker, StreamSenderFactory
from megatron_grpo.errors import RunError
from tests.support.vllm.servers import stream

HOST, TIMEOUT = "127.0.0.1", 60
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
HERE = ServerWorker("the near server", "cpu", channels.device_identity(CPU), {})
ELSEWHERE = ServerWorker("the far server", "cpu", "elsewhere", {})


def host_board():
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return Board(store, TIMEOUT), port


def factory_for(*workers, port=0, mode="auto"):
    return StreamSenderFactory(HOST, port, TIMEOUT, mode, workers, channels.network_identity())


def receive(port, worker):
    got = {}
    with closing(Receiver(Board.connect(HOST, port, TIMEOUT), HOST, worker, CPU, nullcontext)) as receiver:
        receiver.receive(0, lambda tensors: got.update({name: tensor.clone() for name, tensor in tensors.items()}))
    return got


def test_three_senders_at_once_reach_workers_that_share_and_workers_that_do_not():
    board, port = host_board()
    factory = factory_for(ELSEWHERE, HERE, ELSEWHERE, HERE, port=port)
    stages = [{f"{stage}.{index}": torch.randn(index * 37 % 100 + 1, 50) for index in range(40)} for stage in range(3)]
    senders = [factory.open(index, CPU) for index in range(3)]
    with ThreadPoolExecutor(7) as pool:
        received = [pool.submit(receive, port, worker) for worker in range(4)]
        list(pool.map(lambda sender, tensors: sender.send(stream(tensors), 0), senders, stages))
        board.post({"kind": "end"})
    for got in received:
        torch.testing.assert_close(got.result(), stages[0] | stages[1] | stages[2], rtol=0, atol=0)
    for sender in senders:
        sender.close()


def test_later_syncs_leave_out_the_workers_of_lost_servers():
    board, port = host_board()
    sender = factory_for(ELSEWHERE, HERE, ELSEWHERE, HERE, ELSEWHERE, port=port).open(0, CPU)
    receivers = [Receiver(Board.connect(HOST, port, TIMEOUT), HOST, worker, CPU, nullcontext) for worker in range(5)]

    def receive_one_sync(worker, start):
        got = {}
        receivers[worker].receive(start, lambda tensors: got.update({name: t.clone() for name, t in tensors.items()}))
        return got

    for present in ([0, 1, 2, 3, 4], [1, 2, 3, 4], [2, 3, 4], [3, 4], [3]):
        board.set_absent([worker for worker in range(5) if worker not in present])
        tensors, start = {str(index): torch.randn(60, 50) for index in range(3)}, board.count_messages()
        with ThreadPoolExecutor(5) as pool:
            received = [pool.submit(receive_one_sync, worker, start) for worker in present]
            sender.send(stream(tensors), 0)
            board.post({"kind": "end"})
        for got in received:
            torch.testing.assert_close(got.result(), tensors, rtol=0, atol=0)
    for each in (sender, *receivers):
        each.close()


@pytest.mark.parametrize("worker", [HERE, ELSEWHERE])
def test_a_sender_that_waits_for_a_worker_stops_with_the_first_failure_reported(worker, monkeypatch):
    board, port = host_board()
    monkeypatch.setattr(channels, "join_group", lambda *place: board.wait(lambda: False))  # nobody comes
    board.report_failure("the cause")
    board.report_failure("a symptom")
    with closing(factory_for(worker, port=port).open(0, CPU)) as sender, pytest.raises(RunError, match=r"^the cause$"):
        sender.send(stream({"a": torch.ones(3)}), 0)


class EndlessWork:
    """As NCCL's broadcast is when its sender has died."""

    def is_completed(self):
        return False


def test_the_wait_for_an_endless_broadcast_ends_at_the_timeout_a_failure_or_the_trainers_end():
    board, port = host_board()
    with pytest.raises(TimeoutError):
        Board.connect(HOST, port, timeout=0.5).wait_for_work(EndlessWork())
    worker = Board.connect(HOST, port, TIMEOUT)
    board.report_failure("given up")
    with pytest.raises(SyncFailed, match="given up"):
        worker.wait_for_work(EndlessWork())
    del board
    with pytest.raises(dist.DistError):
        worker.wait_for_work(EndlessWork())


def test_a_stage_is_admitted_only_if_it_reaches_the_board_and_every_worker():
    factory = factory_for(HERE, ELSEWHERE)
    assert factory.can_send_from(CPU)
    assert not replace(factory, network="another node").can_send_from(CPU)
    assert replace(factory, network="another node", host="first-node").can_send_from(CPU)
    assert not replace(factory, mode="shared").can_send_from(CPU)


def test_a_worker_with_other_nccl_settings_gets_its_weights_by_gloo(monkeypatch, caplog):
    monkeypatch.setattr(channels, "device_identity", lambda device: "the trainer's")
    plain = replace(ELSEWHERE, device_type="cuda")
    pinned = replace(plain, nccl_settings={"NCCL_MAX_NCHANNELS": "1"})
    assert factory_for(plain).group_device(GPU) == GPU
    assert factory_for(plain, pinned).group_device(GPU) == CPU
    assert "NCCL_MAX_NCHANNELS" in caplog.text
    monkeypatch.setenv("NCCL_MAX_NCHANNELS", "1")
    assert factory_for(pinned).group_device(GPU) == GPU


def test_leaving_a_group_does_not_wait_for_a_stalled_broadcast():
    store, join = (
        dist.HashStore(),
        partial(channels.join_group, size=2, address="127.0.0.1", device=torch.device("cpu"), timeout=600),
    )
    with ThreadPoolExecutor(2) as threads:
        sender, *groups = threads.map(partial(join, store), (0, 1))
    stalled = channels.broadcast(groups[0], torch.zeros(4))
    channels.leave_groups(groups)
    assert not groups
    assert not stalled.is_completed()
    channels.broadcast(sender, torch.ones(4)).wait()  # so that the thread ends
