async def test_quotas_and_members_are_an_admins_to_set_and_outlast_a_restart(api):
    await api.node()
    alice, bob = await api.token("alice"), await api.token("bob")
    for method, path, body in (
        ("PUT", "/v1/quotas/project/vision", {"gpus": 2}),
        ("POST", "/v1/projects/vision/members", {"add": ["alice"]}),
    ):
        assert (await api.call(method, path, body, alice)).status == 403
        await api.ok(method, path, body)
    await api.claim(alice, gpus=2, project="vision")
    await api.restart()

    async def ask(token):
        reply = await api.call("POST", "/v1/claims", {"gpus": 1, "project": "vision"}, token)
        return reply.status, reply.body.get("type", "").rpartition(":")[2]

    assert [await ask(alice), await ask(bob)] == [(409, "over-quota"), (403, "forbidden")]
    (quota,) = (await api.get("/v1/quotas"))["quotas"]
    assert (quota["held"], quota["gpus"]) == (2, 2)
    await api.ok("DELETE", "/v1/quotas/project/vision")
    await api.ok("DELETE", "/v1/projects/vision/members")
    assert await ask(bob) == (201, "")
    changes = [notice["type"] for notice in (await api.get("/v1/history"))["notices"]]
    assert [change for change in changes if change.startswith(("quota", "project"))] == [
        "quota.set",
        "project.changed",
        "quota.set",
        "project.opened",
    ]
