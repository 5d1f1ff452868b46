"""A real Dask scheduler and two worker processes, all on 127.0.0.1."""

import os
import signal
from dataclasses import replace
from types import SimpleNamespace

import distributed
import numpy as np
import pytest

import perdure
from perdure.bench.running import cluster as on_cluster
from perdure.bench.running import jobs as runner
from research.samples import blob_dataset


def test_a_sweep_survives_a_killed_worker_and_gets_the_local_figures(tmp_path):
    experiment = perdure.Experiment("permuted", tasks=4, data=blob_dataset(rows=400), seeds=2)
    experiment = replace(experiment, methods=["naive", "er", "ewc"], hidden=8)
    cluster = distributed.LocalCluster(
        host="127.0.0.1", dashboard_address="127.0.0.1:0", n_workers=2, threads_per_worker=1
    )
    with cluster, distributed.Client(cluster) as client:
        killed = []

        def kill_a_busy_worker(activity, done, total):
            busy = [address for address, tasks in client.processing().items() if tasks]
            if done and busy and not killed:
                nannies = {nanny.worker_address: nanny for nanny in cluster.workers.values()}
                killed.append(nannies[busy[0]].pid)
                os.kill(killed[0], signal.SIGKILL)

        address = cluster.scheduler_address
        remote = perdure.run(experiment, tmp_path, scheduler=address, progress=kill_a_busy_worker)
    assert killed
    for there, here in zip(remote, perdure.run(experiment, jobs=1), strict=True):
        assert there.settings == here.settings
        np.testing.assert_array_equal(there.accuracy, here.accuracy)


def test_no_workers_is_said_and_a_worker_of_another_algorithm_is_refused(monkeypatch):
    monkeypatch.setattr(on_cluster, "PATIENCE_SECONDS", 0.1)
    experiment = perdure.Experiment("split", data=blob_dataset(), heads="mlp", seeds=1)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with distributed.LocalCluster(n_workers=0, processes=False, **local) as cluster:
        said = []

        def send_a_stranger(message, *_, **__):
            said.append(str(message))
            monkeypatch.setattr(runner, "ALGORITHM_VERSION", 99)
            cluster.scale(1)

        monkeypatch.setattr(on_cluster, "warnings", SimpleNamespace(warn=send_a_stranger))
        with pytest.raises(perdure.PerdureError, match="version 99 of the algorithms"):
            perdure.run(experiment, scheduler=cluster.scheduler_address)
    assert said[0].startswith("The scheduler has no workers.")
