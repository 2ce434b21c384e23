"""Who may call a server, and what it does with requests that our client would not send."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from servers import PlainClient, add_one, counter, keys_message, value_of
from support import gaussian, run_python, table_of

import carls_ops as carls
from carls_lite import _checks, _cli
from carls_ops import service_pb2 as pb

pytestmark = pytest.mark.one_store
TOKEN = "open-sesame-4711"
HEADER = pb.Header(table="t")


@pytest.fixture
def secrets(tmp_path):
    """The options of a protected server. Its root certificate is in ca.pem."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "tls_cert")
    issued.private_key_pem.write_to_path(tmp_path / "tls_key")
    (tmp_path / "token_file").write_text(TOKEN + "\n")
    return {name: tmp_path / name for name in ("tls_cert", "tls_key", "token_file")}


def test_tls_and_a_token(serve, secrets, tmp_path, capfd):
    server = serve(*(f"--{name.replace('_', '-')}={path}" for name, path in secrets.items()))
    root = tmp_path / "ca.pem"
    for certificates in (root, str(root), root.read_text(), root.read_bytes()):
        add_one(counter(server, credentials=carls.Credentials(TOKEN, certificates)))
    messages = []
    for token, certificates, error in [
        (None, root, tf.errors.UnauthenticatedError),
        (TOKEN[:-1], root, tf.errors.UnauthenticatedError),
        (TOKEN + "x", root, tf.errors.UnauthenticatedError),
        (TOKEN[:-1] + "x", root, tf.errors.UnauthenticatedError),
        (TOKEN, trustme.CA().cert_pem.bytes(), tf.errors.UnavailableError),
        (TOKEN, None, tf.errors.UnavailableError),
    ]:
        with pytest.raises(error, match=server.address) as caught:
            counter(server, credentials=carls.Credentials(token, certificates), timeout_ms=4000)
        messages.append(caught.value.message)
    assert "CERTIFICATE_VERIFY_FAILED" in messages[4]
    with pytest.raises(tf.errors.UnavailableError, match=r"(?i)hostname|peer name"):
        carls.Table(
            1,
            name="t",
            service_address=f"localhost:{server.port}",
            credentials=carls.Credentials(TOKEN, root),
        )
    assert value_of(counter(server, credentials=carls.Credentials(TOKEN, root))) == 4
    assert TOKEN[:-1] not in "".join([*messages, server.log(), *capfd.readouterr()])


def test_no_graph_or_save_holds_the_token_and_the_environment_gives_it(
    secrets, tmp_path, monkeypatch, capsys
):
    with carls.Server(**secrets, data_dir=tmp_path / "out/data") as server:
        module = tf.Module()

        @tf.function(input_signature=[])
        def read():
            if not hasattr(module, "table"):  # Made within a trace.
                module.table = counter(
                    server, credentials=carls.Credentials(TOKEN, tmp_path / "ca.pem")
                )
            return module.table.lookup("a", False)

        module.read = read
        assert TOKEN not in str(read.get_concrete_function().graph.as_graph_def())
        add_one(module.table)
        tf.saved_model.save(module, tmp_path / "out/model")
        tf.train.Checkpoint(module).save(tmp_path / "out/checkpoint")

        monkeypatch.setenv("CARLS_ROOT_CERTIFICATES", str(tmp_path / "ca.pem"))
        loaded = tf.saved_model.load(tmp_path / "out/model")
        with pytest.raises(tf.errors.UnauthenticatedError):
            loaded.read()
        assert _cli.main(["inspect", server.address]) == 1
        assert "token is missing or wrong" in capsys.readouterr().err
        monkeypatch.setenv("CARLS_TOKEN", TOKEN)
        assert loaded.read() == [1]
        assert _cli.main(["inspect", server.address]) == 0
        assert carls.top_k([1], 1, module.table.config, "t", server.address).keys == [b"a"]
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert not any(TOKEN.encode() in file.read_bytes() for file in files)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_reads_alike_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "token").write_bytes(f" {TOKEN}\r\n\r\n".encode(encoding))
    with carls.Server(token_file=tmp_path / "token") as server:
        assert len(counter(server, credentials=carls.Credentials(TOKEN + "\n"))) == 0
        with pytest.raises(tf.errors.UnauthenticatedError):
            counter(server)


def test_the_scheme_of_a_token_may_be_in_any_case(tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    with carls.Server(token_file=tmp_path / "token") as server:
        metadata = [("authorization", f"bearer {TOKEN}")]
        assert PlainClient(server.address)("List", b"", metadata=metadata) == []


@pytest.mark.parametrize(
    ("encoding", "line_end"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", "\xa0\n\n  ")],
)
def test_pem_reads_alike_however_it_was_saved(secrets, tmp_path, encoding, line_end):
    root = tmp_path / "ca.pem"
    for file in (root, secrets["tls_cert"], secrets["tls_key"]):
        file.write_bytes(file.read_text().replace("\n", line_end).encode(encoding))
    with carls.Server(**secrets) as server:
        for certificates in (root, root.read_bytes()):
            assert len(counter(server, credentials=carls.Credentials(TOKEN, certificates))) == 0


def test_a_key_may_come_through_a_pipe(secrets, tmp_path):
    read_end, write_end = os.pipe()
    with open(write_end, "wb") as pipe:
        pipe.write(secrets["tls_key"].read_bytes())
    with open(read_end), carls.Server(**{**secrets, "tls_key": f"/dev/fd/{read_end}"}) as server:
        assert len(counter(server, credentials=carls.Credentials(TOKEN, tmp_path / "ca.pem"))) == 0


@pytest.mark.parametrize("lacking", ["tempfile.TemporaryFile", "os.memfd_create"])
def test_tls_needs_either_temporary_files_or_files_in_memory(secrets, monkeypatch, lacking):
    if not hasattr(os, "memfd_create"):
        pytest.skip("This Python has no files in memory.")
    monkeypatch.delattr(lacking)
    with carls.Server(**secrets) as server:
        assert server.port > 0


@pytest.mark.parametrize("text", ["", " \n", f"{TOKEN}\nsecond", f"{TOKEN}é"])
def test_a_bad_token_is_refused_and_not_shown(tmp_path, text):
    (tmp_path / "token").write_text(text)
    for make in (
        lambda: carls.Server(token_file=tmp_path / "token"),
        lambda: carls.Credentials(text),
    ):
        with pytest.raises(ValueError, match="The token") as caught:
            make()
        assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "localhost.invalid"])
@pytest.mark.parametrize("given", [[], ["token_file"], ["tls_cert", "tls_key"]])
def test_another_host_needs_tls_and_a_token(secrets, host, given):
    with pytest.raises(ValueError, match=f'host is "{host}".*--insecure'):
        carls.Server(host=host, **{name: secrets[name] for name in given})


def test_another_host_is_served_with_tls_and_a_token_or_insecure(secrets, tmp_path):
    credentials = carls.Credentials(TOKEN, tmp_path / "ca.pem")
    for options, given in [(secrets, credentials), ({"insecure": True}, None)]:
        with carls.Server(host="0.0.0.0", **options) as server:
            address = f"127.0.0.1:{server.port}"
            assert len(carls.Table(1, name="t", service_address=address, credentials=given)) == 0


def test_the_command_passes_its_options_on(capsys):
    for arguments, text in [
        (["--host", "0.0.0.0"], "or --insecure"),
        (["--insecure", "--max-memory", "lots"], "max_memory is 'lots'"),
        (["--token-file", "absent"], "No such file or directory: 'absent'"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_cli.signal, "signal", lambda *_: None)
            assert _cli.main(["serve", "--in-memory", *arguments]) == 1
        assert text in capsys.readouterr().err


def test_bad_options(secrets, tmp_path):
    trustme.CA().private_key_pem.write_to_path(tmp_path / "other_key")
    for options, text in [
        ({"tls_cert": secrets["tls_cert"]}, "TLS needs both"),
        ({**secrets, "tls_key": tmp_path / "other_key"}, "certificate and its key"),
        ({**secrets, "tls_cert": secrets["token_file"]}, "must be a PEM certificate"),
        ({"port": 70000}, "port is 70000"),
        ({"host": ""}, 'host is ""'),
        ({"data_dir": ""}, "data_dir is ''"),
        ({"save_every": 0}, "save_every is 0"),
        ({"save_every": float("nan")}, "save_every is nan"),
        ({"max_memory": "lots"}, "max_memory is 'lots'"),
        ({"max_memory": 0}, "max_memory is 0"),
    ]:
        with pytest.raises(ValueError, match=text):
            carls.Server(**options)


def test_sizes():
    sizes = {
        "12": 12,
        "2kB": 2000,
        "2 KiB": 2048,
        "1.5gb": 15 * 10**8,
        "8G": 8 << 30,
        "3Mi": 3 << 20,
    }
    assert {text: _checks.size("max_memory", text) for text in sizes} == sizes


@pytest.fixture
def served():
    with carls.Server() as server:
        yield (
            table_of(gaussian(5, 2), name="t", service_address=server.address),
            PlainClient(server.address),
        )


def test_plain_grpc_can_look_up(served):
    table, call = served
    (reply,) = call("Lookup", pb.LookupRequest(header=HEADER, keys=keys_message([b"k3", b"k0"])))
    assert reply.values == table.lookup(["k3", "k0"]).numpy().tobytes()


@pytest.mark.parametrize(
    ("protocol", "agent", "text"),
    [(4, "other", "client has protocol 4.* server"), (0, "grpc-c++/1", "protocol 1.* client")],
)
def test_a_client_of_another_protocol_is_refused(protocol, agent, text):
    options = [("grpc.enable_http_proxy", 0), ("grpc.primary_user_agent", agent)]
    with carls.Server() as server:
        counter(server)
        call, header = PlainClient(server.address), {"table": "t", "client": 7}
        assert call("Describe", pb.TableRequest(header=header))[0].name == "t"
        call.channel = grpc.insecure_channel(server.address, options)
        with pytest.raises(grpc.RpcError, match=f"server has protocol 3.*{text}"):
            call("Describe", pb.TableRequest(header=header | {"protocol": protocol}))


def test_a_server_without_a_protocol_is_refused():
    server = grpc.server(ThreadPoolExecutor(1))
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with pytest.raises(tf.errors.UnimplementedError, match=r"protocol 1.*protocol 3.*server"):
            carls.Table(2, name="t", service_address=address)
    finally:
        server.stop(None).wait()


def test_the_health_check_needs_no_token(secrets):
    with carls.Server(token_file=secrets["token_file"]) as server:
        health = health_pb2_grpc.HealthStub(PlainClient(server.address).channel)
        for service in ("", "carls.service.Tables"):
            reply = health.Check(health_pb2.HealthCheckRequest(service=service), timeout=60)
            assert reply.status == reply.SERVING


@pytest.mark.gigabytes(3.5)
def test_the_server_outlives_noise_and_an_oversized_request(serve):
    server = serve()
    table = table_of(gaussian(5, 2), name="t", service_address=server.address)
    call = PlainClient(server.address)
    for method in pb.DESCRIPTOR.services_by_name["Tables"].methods_by_name:
        for requests in ([], [b"\xff" * 9]):
            with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
                call(method, *requests)
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        call("Restore", pb.RestoreRequest(header=HEADER, size=2**60))
    code = """
        import sys, grpc, pytest, servers
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            servers.PlainClient(sys.argv[1])("Lookup", bytes(2**30 + 1))
        """
    run_python(server.address, code=code)
    assert np.isfinite(table.to_tensors()[1]).all()
    assert server.process.poll() is None


def test_without_grpc_local_tables_work_and_the_error_says_what_to_install(tmp_path):
    package = Path(_cli.__file__).parent
    shutil.copytree(
        package, tmp_path / "carls_lite", ignore=shutil.ignore_patterns("libcarls.grpc.so")
    )
    code = """
        import carls_ops as carls, pytest, tensorflow as tf
        assert len(carls.Table(2)) == 0
        for make in (carls.Server, lambda: carls.Table(2, name="t", service_address="127.0.0.1:1")):
            with pytest.raises(tf.errors.UnimplementedError, match="pip install .*tensorflow==2"):
                make()
        """
    run_python(code=code, cwd=tmp_path)
