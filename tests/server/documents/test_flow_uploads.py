from tests.documents.flow.files import run, word
from tests.server.documents.test_ocr_route import as_document


def test_an_upload_is_read_by_its_bytes_or_else_its_name(site, shades):
    assert site.parse(word(run("Paid")), "blob").json()["markdown"] == "Paid\n"
    assert site.parse(b"Pier,Fee\nNorth,12", "a.csv").json()["markdown"].startswith("| Pier | Fee |")
    assert "text needs a name" in site.parse(b"Pier,Fee\nNorth,12", "blob").text
    assert not shades


def test_a_job_and_an_ocr_request_take_them_too(site):
    assert site.submit(word(run("Paid")), preview=True).result()["markdown"] == "Paid\n"
    table = b"Pier,Fee\nNorth,12"
    file = site.client.post("/v1/files", files={"file": ("a.csv", table)}).json()
    typed = as_document(table)["document_url"].replace("application/pdf", "text/csv")
    for document in (
        {"file_id": file["id"]},
        {"document_url": typed},
        as_document(table) | {"document_name": "a.csv"},
    ):
        [page] = site.client.post("/v1/ocr", json={"document": document}).json()["pages"]
        assert page["markdown"].startswith("| Pier | Fee |") and page["dimensions"] is None
    site.client.delete(f"/v1/files/{file['id']}")
