from harness.waiting import until


def test_a_waiting_run_that_dies_during_an_outage_leaves_the_queue_afterwards(machine):
    service = machine.serve()
    machine.start_agent()
    machine.cli("reserve", "--gpus", "4", "--for", "1h")
    run = machine.spawn("run", "true")
    claim = run.stderr.readline().split()[2]
    service.kill()
    run.kill()
    run.wait()
    service.start()
    path = f"/v1/claims/{claim}/steps"  # a GET of the claim itself would count as a poll
    until(lambda: len(machine.admin.get(path, dict)["steps"]) > 1, "its end", 30)
    assert machine.admin.get("/v1/queue", dict)["claims"] == []
