"""Signing a browser in, with a token, a link or the identity provider, and out again."""

import hmac
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from urllib.parse import parse_qs

from aiohttp import web
from msgspec import Struct

from gpuledger.api.errors import Forbidden, Malformed, Refusal, TooMany, Unauthenticated
from gpuledger.core.model.fields import Role
from gpuledger.server.dashboard import rendering, urls
from gpuledger.server.dashboard.page_call import Page
from gpuledger.server.dashboard.pages import PAGES
from gpuledger.server.dashboard.responses import redirect, wants_html, with_error_pages
from gpuledger.server.http import problems
from gpuledger.server.http.auth import BearerTokens, hash_of
from gpuledger.server.http.routing import read_open_body
from gpuledger.server.leader.election import Leader
from gpuledger.server.leader.writer import Writer
from gpuledger.server.sign_in.cookies import Credentials, cookie_name
from gpuledger.server.sign_in.service import SignIn, is_secure
from gpuledger.store.database import Unavailable

CALLBACK_PATH, DONE_PATH = "/sign-in/callback", "/sign-in/done"
FLOW_LIFE = timedelta(minutes=15)
MAX_NEXT = 2000  # characters: it has to fit in a cookie
# A cookie is kept beyond its session, so that the sign-in page can say why that ended.
COOKIE_AFTERLIFE = timedelta(days=30)
SIGN_OUT_NOT_RECORDED = (
    "this browser is signed out, but the ledger could not record that. A copy of its cookie "
    "may work until the session runs out, or is revoked"
)

# The addresses that answer with a page of ours, and never with a file or a redirect.
_PAGE = re.compile(
    "|".join(
        re.sub(r"{\w+}", "[A-Za-z0-9_.:%-]+", each.path) for each in PAGES if each.reply is Page
    )
)


class Flow(Struct, frozen=True, array_like=True):
    """A sign-in at the provider, kept in a cookie. Other ports see that, so the nonce and PKCE's
    verifier are not in it, and are derived from `state`."""

    state: str
    next: str
    expires_at: datetime


class SignInPages:
    def __init__(self, leader: Leader, tokens: BearerTokens, sign_in: SignIn) -> None:
        self._leader, self._tokens, self._sign_in = leader, tokens, sign_in
        self._cookies = sign_in.cookies

    def mount(self, app: web.Application) -> None:
        for method, path, handler in [
            ("GET", "/sign-in", self._page),
            ("POST", "/sign-in", self._with_token),
            ("GET", "/sign-in/provider", self._go_to_provider),
            ("GET", CALLBACK_PATH, self._back_from_provider),
            ("GET", DONE_PATH, _done),
            ("POST", "/sign-out", self._sign_out),
        ]:
            app.router.add_route(method, path, with_error_pages(handler))

    async def _page(self, request: web.Request) -> web.Response:
        writer = self._leader.term().writer  # first, so that a follower redirects to the leader
        ended = self._cookies.why_ended(request.headers, writer)
        await writer.wait_for_commit()  # also, an outage must not use a link up
        if "code" not in request.query:
            return await self._form(request, ended, status=200)
        redeem = partial(self._sign_in.redeem_link, request.query["code"])
        try:
            return await self._enter(request, _next(request), redeem)
        except Refusal as error:
            with suppress(Unauthenticated):  # the same link, clicked again
                self._cookies.caller(request.headers, writer)
                return redirect("/")
            return await self._form(request, error)

    async def _with_token(self, request: web.Request) -> web.Response:
        _refuse_other_sites(request)
        try:
            form = parse_qs((await read_open_body(request)).decode(), errors="strict")
        except UnicodeError:
            raise Malformed("the form could not be read; open /sign-in and try again") from None
        secret = form.get("token", [""])[0].strip()
        hashed = hash_of(secret)

        def start(writer: Writer) -> Credentials:
            caller = self._tokens.caller_by_secret(secret, hashed, writer)
            return self._cookies.for_token(caller, hashed, writer)

        try:
            return await self._enter(request, _next(request), start)
        except Unauthenticated as error:
            return await self._form(request, error)

    async def _go_to_provider(self, request: web.Request) -> web.Response:
        now = self._leader.term().writer.now()
        flow = Flow(secrets.token_urlsafe(24), _next(request), now + FLOW_LIFE)
        try:
            url = await self._sign_in.provider.authorization_url(
                self._sign_in.address(request) + CALLBACK_PATH, flow.state, *self._secrets(flow)
            )
        except Refusal as error:
            return await self._form(request, error)
        response = redirect(url)
        _set_cookie(request, response, "flow", self._sign_in.signer.sign("flow", flow), FLOW_LIFE)
        return response

    async def _back_from_provider(self, request: web.Request) -> web.Response:
        await self._leader.term().writer.wait_for_commit()  # an outage must not use the code up
        try:
            flow, provider = self._own_flow(request), self._sign_in.provider
            back_to = self._sign_in.address(request) + CALLBACK_PATH
            person = await provider.redeem_answer(request.query, back_to, *self._secrets(flow))
            start = partial(self._sign_in.start_in_browser, person)
            response = await self._enter(request, flow.next, start)
        except Refusal as error:
            return await self._form(request, error)
        response.del_cookie(cookie_name(request.headers, "flow"))
        return response

    async def _sign_out(self, request: web.Request) -> web.Response:
        """Deletes the cookie even in an outage, since the user may be about to walk away."""
        _refuse_other_sites(request)
        response = redirect("/sign-in")
        try:
            if "gpuledger-session" in request.headers.get("Cookie", ""):
                term = self._leader.term()
                ended = self._cookies.end(request.headers, term.writer)
                await term.writer.wait_for_commit()
                await term.revocations.remember(ended)
        except (Unavailable, TooMany) as error:
            status = problems.describe(error).status
            response = await self._form(request, Refusal(SIGN_OUT_NOT_RECORDED), status)
        for name in self._cookies.names_of_ours(request.headers):
            response.del_cookie(name)
        return response

    def _own_flow(self, request: web.Request) -> Flow:
        cookie = request.cookies.get(cookie_name(request.headers, "flow"), "")
        flow = self._sign_in.signer.read("flow", cookie, Flow)
        state = request.query.get("state", "").encode(errors="replace")
        now = self._leader.term().writer.now()
        if flow and hmac.compare_digest(flow.state.encode(), state) and now < flow.expires_at:
            return flow
        raise Unauthenticated(
            "that sign-in was not begun in this browser, or took too long; try again",
            "sign_in_stale",
        )

    def _secrets(self, flow: Flow) -> tuple[str, str]:
        derive = self._sign_in.signer.derive
        return derive("nonce", flow.state), derive("verifier", flow.state)

    async def _enter(
        self, request: web.Request, wanted: str, start: Callable[[Writer], Credentials]
    ) -> web.Response:
        writer = self._leader.term().writer
        try:
            cookie, action_key, role = start(writer)
        finally:
            await writer.wait_for_commit()
        if wants_html(request):
            # A fragment is sent to no server. static/actions.js stores the key, and removes it.
            wanted = f"{_landing(wanted, role)}#key={action_key}"
        response, life = redirect(wanted), self._sign_in.settings.session_life
        _set_cookie(request, response, "session", cookie, life + COOKIE_AFTERLIFE)
        return response

    async def _form(
        self, request: web.Request, error: Refusal | None, status: int | None = None
    ) -> web.Response:
        # Browsers get 200: a mistyped token is routine, and a 401 would be logged in the console.
        if status is None:
            status = problems.describe(error).status if error and not wants_html(request) else 200
        values = {
            "error": error and str(error),
            "next": request.query.get("next"),
            "has_provider": self._sign_in.settings.provider is not None,
        }
        return await rendering.page(request, Page("sign_in.html", values), status=status)


def _landing(wanted: str, role: Role) -> str:
    """The page that takes the action key. A redirect would drop it, or carry it to another site."""
    if wanted == "/" and role == "user":
        return "/mine"
    return (
        wanted if _PAGE.fullmatch(wanted.partition("?")[0]) else urls.page(DONE_PATH, next=wanted)
    )


async def _done(request: web.Request) -> web.Response:
    """A browser follows Refresh only once the page has loaded, and so has stored the key."""
    response = await rendering.page(request, Page("signed_in.html", {}))
    response.headers["Refresh"] = f"0; url={_next(request)}"
    return response


def _next(request: web.Request) -> str:
    """The page to go on to. //host and /\\host would lead to another site."""
    wanted = request.query.get("next", "").partition("#")[0]
    is_ours = len(wanted) <= MAX_NEXT and re.fullmatch(r"/(?![/\\])[!-~]*", wanted)
    return wanted if is_ours else "/"


def _set_cookie(
    request: web.Request, response: web.Response, stem: str, value: str, life: timedelta
) -> None:
    response.set_cookie(
        cookie_name(request.headers, stem),
        value,
        max_age=int(life.total_seconds()),
        httponly=True,
        samesite="Lax",  # so that a link in a chat opens signed in; no GET takes an action
        secure=is_secure(request),
    )


def _refuse_other_sites(request: web.Request) -> None:
    if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
        raise Forbidden("another site's page may not sign you in or out")
