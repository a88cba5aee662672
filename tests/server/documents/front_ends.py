"""The requests that two chat front ends make at their default settings, and what they take from the replies."""

import httpx
import requests


def open_webui(url, key, path):
    """Its loader, on `requests`. It calls every file a PDF."""
    with requests.Session() as session, path.open("rb") as file:
        session.trust_env = False
        session.headers.update(
            {"Authorization": f"Bearer {key}", "User-Agent": "OpenWebUI-MistralLoader/2.0"}
        )

        def call(method, route, **fields):
            response = session.request(method, f"{url}/v1{route}", timeout=60, **fields)
            response.raise_for_status()
            return response.json()

        files = {"file": (path.name, file, "application/pdf")}
        id_ = call("POST", "/files", files=files, data={"purpose": "ocr"})["id"]
        signed = call("GET", f"/files/{id_}/url", params={"expiry": 1})["url"]
        document = {"type": "document_url", "document_url": signed}
        body = {"model": "mistral-ocr-latest", "document": document, "include_image_base64": False}
        pages = call("POST", "/ocr", json=body)["pages"]
        call("DELETE", f"/files/{id_}")
    return {page["index"]: page["markdown"] for page in pages}


def librechat(url, key, path):
    """It streams its form, so the body has no length. It names an image as one, and wants no figures."""
    with httpx.Client(base_url=f"{url}/v1", headers={"Authorization": f"Bearer {key}"}, timeout=60) as client:
        form = httpx.Request(
            "POST", url, data={"purpose": "ocr"}, files={"file": (path.name, path.read_bytes())}
        )
        headers = {"Content-Type": form.headers["content-type"]}
        id_ = (
            client.post("/files", content=iter([form.read()]), headers=headers)
            .raise_for_status()
            .json()["id"]
        )
        signed = client.get(f"/files/{id_}/url?expiry=24").raise_for_status().json()["url"]
        kind = "document_url" if path.suffix == ".pdf" else "image_url"
        body = {"model": "mistral-ocr-latest", "image_limit": 0, "include_image_base64": False}
        reply = client.post("/ocr", json={**body, "document": {"type": kind, kind: signed}})
        client.delete(f"/files/{id_}").raise_for_status()
    if reply.is_error:
        return reply.json()["message"]
    return dict(enumerate(page["markdown"] for page in reply.json()["pages"]))
