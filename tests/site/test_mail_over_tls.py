import ssl

import pytest
from aiosmtpd.smtp import AuthResult

from slotwise.dispatch.notices.mail import send
from slotwise.local.certificates import issue
from slotwise.pushqueue.outcomes import Outcome
from slotwise.v1.stored_pb2 import Notice
from tests.site.receivers import MailServer

NOTICE = Notice(id="1", address="ann@example.com", task_id="7", user="ann", state="FAILED")


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mail")
    issue(folder, ["127.0.0.1"])
    return folder


def send_to(server, scheme):
    url = server.url.replace("smtp://", f"{scheme}://farm:p%40ss@")
    return send(url, "farm@example.com", NOTICE, 60).outcome


def check_password(_server, _session, _envelope, _mechanism, given):
    return AuthResult(success=(given.login, given.password) == (b"farm", b"p@ss"), handled=False)


@pytest.mark.filterwarnings("ignore:Session.login_data")
@pytest.mark.parametrize(("scheme", "option"), [("smtp", "tls_context"), ("smtps", "ssl_context")])
def test_a_password_goes_only_to_a_trusted_server(certificates, monkeypatch, scheme, option):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "server.pem", certificates / "server-key.pem")
    # aiosmtpd counts only STARTTLS as TLS.
    options = {option: context, "auth_require_tls": scheme == "smtp"}
    with MailServer(authenticator=check_password, **options) as server:
        with pytest.raises(ssl.SSLCertVerificationError):
            send_to(server, scheme)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))
        assert (send_to(server, scheme), len(server.accepted)) == (Outcome.OK, 1)


def test_a_password_is_not_sent_in_the_clear():
    with MailServer(authenticator=check_password, auth_require_tls=False) as server:
        assert (send_to(server, "smtp"), server.seen) == (Outcome.FATAL, [])
