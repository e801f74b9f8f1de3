import dataclasses
import gzip
import hashlib
import http.server
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stn import InputError
from stn.data.collect import CollectOptions, collect
from stn.data.sources.mnist import FASHION_MNIST, FILES, MNIST
from stn.data.spec import DataSpec, Request
from tests.images import idx_files, idx_folder, labels_of, opened

CONTENT = idx_files()
SMALL = dataclasses.replace(
    MNIST, sha256=tuple(hashlib.sha256(CONTENT[n]).hexdigest() for n in FILES)
)


def read(idx_set, root, download=True, **settings):
    spec = DataSpec(root=root, download=download, **settings)
    return collect(idx_set.list_samples(Request(spec)), {}, spec.preprocessing, CollectOptions())


def holds_content(collection):
    pixels = CONTENT["train-images-idx3-ubyte"][16:] + CONTENT["t10k-images-idx3-ubyte"][16:]
    return collection.images.numpy().tobytes() == pixels


@pytest.fixture
def mirror(monkeypatch):
    """A server on loopback, whose first path segment says how it behaves."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    released = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, behavior, name = self.path.split("/")
            content = CONTENT[name.removesuffix(".gz")]
            if behavior == "silent":
                released.wait(60)
                return
            if behavior == "missing":
                self.send_error(404)
                return
            body = gzip.compress(content[:-1] + b"\7" if behavior == "wrong" else content)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if behavior == "cut" else body)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield lambda behavior: f"http://127.0.0.1:{server.server_port}/{behavior}"
        released.set()
        server.shutdown()


def test_the_sample_is_the_start_of_mnist_and_says_so():
    sample = opened(name="mnist_sample")
    assert sample.images.shape == (12000, 1, 28, 28)
    assert labels_of(sample)[0][sample.splits["train"]][:8].tolist() == [5, 0, 4, 1, 9, 2, 1, 3]
    assert labels_of(sample)[0][sample.splits["test"]][:8].tolist() == [7, 2, 1, 0, 4, 1, 4, 9]
    assert "sample" in sample.source


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("place", [".", "MNIST/raw"])
def test_reads_compressed_or_plain_files_in_either_layout(tmp_path, compressed, place):
    idx_folder(tmp_path / place, compressed)
    collection = read(SMALL, str(tmp_path))
    assert holds_content(collection)
    assert [len(collection.splits[split]) for split in ("train", "test")] == [30, 10]


def test_other_files_are_not_passed_off_as_mnist(tmp_path):
    assert "not the full MNIST" in read(MNIST, str(idx_folder(tmp_path))).source


def test_fashion_mnist_has_its_class_names(tmp_path):
    idx_folder(tmp_path / "FashionMNIST/raw")
    assert labels_of(read(FASHION_MNIST, str(tmp_path)))[1][9] == "Ankle boot"


def test_downloads_once_from_the_first_mirror_that_works(tmp_path, mirror):
    mirrors = [mirror(behavior) for behavior in ("missing", "cut", "wrong", "good")]
    assert holds_content(read(SMALL, str(tmp_path), mirrors=mirrors))
    assert holds_content(read(SMALL, str(tmp_path), download=False))


@pytest.mark.parametrize(
    ("behavior", "cause"), [("missing", "404"), ("wrong", "checksum"), ("silent", "timed out")]
)
def test_a_failed_download_says_what_to_put_where(tmp_path, mirror, behavior, cause):
    with pytest.raises(InputError, match=cause) as error:
        read(
            SMALL,
            str(tmp_path),
            mirrors=[mirror(behavior)],
            timeout=0.2 if behavior == "silent" else 20,
        )
    assert all(str(part) in str(error.value) for part in (*FILES, tmp_path))
    assert not list(tmp_path.iterdir())


def test_downloads_at_the_same_time_do_not_collide(tmp_path, mirror):
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(read, SMALL, str(tmp_path), mirrors=[mirror("good")]) for _ in range(4)]
    assert all(holds_content(job.result()) for job in jobs)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(f"{n}.gz" for n in FILES)


def test_a_truncated_file_is_replaced_by_a_complete_copy(tmp_path, mirror):
    idx_folder(tmp_path)
    (tmp_path / FILES[0]).write_bytes(CONTENT[FILES[0]][:1000])
    with pytest.raises(InputError, match="is damaged"):
        read(SMALL, str(tmp_path), download=False)
    assert holds_content(read(SMALL, str(tmp_path), mirrors=[mirror("good")]))
    assert holds_content(read(SMALL, str(tmp_path), download=False))


def test_a_download_is_never_mixed_with_other_data(tmp_path, mirror):
    idx_folder(tmp_path, train=20)
    (tmp_path / FILES[2]).unlink()
    with pytest.raises(InputError, match="not the published ones"):
        read(SMALL, str(tmp_path), mirrors=[mirror("good")])


def test_a_header_with_a_false_size_is_refused(tmp_path):
    idx_folder(tmp_path)
    (tmp_path / FILES[0]).write_bytes(struct.pack(">4I", 0x803, 2**31, 28, 28))
    with pytest.raises(InputError, match="the limit is"):
        read(SMALL, str(tmp_path), download=False)


def test_images_and_labels_must_belong_together(tmp_path):
    idx_folder(tmp_path)
    (tmp_path / FILES[1]).write_bytes(idx_files(train=29)[FILES[1]])
    with pytest.raises(InputError, match="don't belong together"):
        read(SMALL, str(tmp_path))
