from tests.documents.flow.files import run, word


def test_an_upload_is_read_by_its_bytes_or_else_its_name(site, shades):
    assert site.parse(word(run("Paid")), "blob").json()["markdown"] == "Paid\n"
    assert site.parse(b"Pier,Fee\nNorth,12", "a.csv").json()["markdown"].startswith("| Pier | Fee |")
    assert "text needs a name" in site.parse(b"Pier,Fee\nNorth,12", "blob").text
    assert not shades
