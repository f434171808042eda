"""The service's flags for signing in."""

import msgspec

from gpuledger.api.errors import Invalid
from gpuledger.api.forms.times import parse_duration
from gpuledger.cli import options
from gpuledger.cli.options import parsed_by, setting
from gpuledger.client.endpoint import checked_url, is_private_url
from gpuledger.core.model.fields import Name

SHORTEST_SESSION, LONGEST_SESSION = "10m", "90d"
ROLES = ("admin", "auditor", "user")
# OpenID Connect's standard profile, which providers commonly let people edit themselves.
EDITABLE_CLAIMS = (
    *("name", "given_name", "family_name", "middle_name", "nickname", "preferred_username"),
    *("email", "phone_number", "profile", "picture", "website", "gender", "birthdate"),
    *("zoneinfo", "locale", "address"),
)


def _issuer(text: str) -> str:
    if not is_private_url(checked_url(text)):
        raise Invalid("the issuer must be an https URL, unless it is on this machine")
    return text.strip()  # with any final slash, since tokens must name it exactly


def _operators_claim(text: str) -> str:
    if text in EDITABLE_CLAIMS:
        raise Invalid(
            f"people can often edit their {text}, and could take another's name or role; "
            "have the provider fill in a claim of your own"
        )
    return text


def _mapping(text: str) -> tuple[str, str]:
    group, _, value = text.rpartition("=")  # an LDAP group has = in its name
    if not (group and value):
        raise Invalid(f"{text!r} must have a group, then =, then what it is given")
    return group, msgspec.convert(value, Name)


def _role_mapping(text: str) -> tuple[str, str]:
    group, role = _mapping(text)
    if role not in ROLES:
        raise Invalid(f"{role!r} is not one of {', '.join(ROLES)}")
    return group, role


def _session_life(text: str) -> float:
    seconds = parse_duration(text)
    if not parse_duration(SHORTEST_SESSION) <= seconds <= parse_duration(LONGEST_SESSION):
        raise Invalid(f"it must be from {SHORTEST_SESSION} to {LONGEST_SESSION}")
    return seconds


sign_in_options = options.together(
    setting(
        "--dashboard-url",
        metavar="URL",
        type=parsed_by(checked_url),
        help="Where browsers reach the service, if through a proxy.  [default: --advertise]",
    ),
    setting(
        "--session-life",
        metavar="DURATION",
        type=parsed_by(_session_life),
        default="7d",
        show_default=True,
        help="How long a sign-in lasts.",
    ),
    setting(
        "--oidc-issuer",
        metavar="URL",
        type=parsed_by(_issuer),
        help="Let people sign in through this OpenID Connect provider.",
    ),
    setting("--oidc-client-id", metavar="ID", help="The service's id at the provider."),
    setting(
        "--oidc-client-secret-file", type=options.FILE, help="Holds its secret, if it has one."
    ),
    setting(
        "--oidc-ca-file", type=options.FILE, help="Trust this CA for the provider's certificate."
    ),
    setting(
        "--oidc-scope",
        metavar="SCOPE",
        multiple=True,
        help="A scope to ask for besides openid. Repeat for more.",
    ),
    setting(
        "--oidc-name-claim",
        metavar="CLAIM",
        type=parsed_by(_operators_claim),
        default="sub",
        show_default=True,
        help="The claim that holds a person's login. They must not be able to edit it.",
    ),
    setting(
        "--oidc-groups-claim",
        metavar="CLAIM",
        type=parsed_by(_operators_claim),
        default="groups",
        show_default=True,
        help="The claim that lists a person's groups.",
    ),
    setting(
        "--oidc-role",
        metavar="GROUP=ROLE",
        type=parsed_by(_role_mapping),
        multiple=True,
        help="Give a group, or * for everyone, a role. The first that matches counts, and anyone "
        "else is refused.  [default: *=user]",
    ),
    setting(
        "--oidc-project",
        metavar="GROUP=PROJECT",
        type=parsed_by(_mapping),
        multiple=True,
        help="Make a group's people the members of a project, as each signs in.",
    ),
)
