"""A headless Chromium that reaches only loopback, and what a user does on the web page."""

import shutil
from contextlib import contextmanager

from tests.support.servers import wait_until

FLAGS = [
    "--headless",
    "--no-sandbox",  # the sandbox cannot start as root, or in most containers
    "--disable-dev-shm-usage",
    # These only save CPU time.
    "--disable-gpu",
    "--disable-features=BackForwardCache,SpareRendererForSitePerProcess",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
WAIT_SECONDS = 30
# Polling from inside the page costs a small part of what it costs through the driver.
WAIT = """
const shownText = (selector) =>
  [...document.querySelectorAll(selector)].map((each) => (each.checkVisibility() ? each.innerText : "")).join("");
return new Promise(function check(resolve) { (%s) ? resolve() : setTimeout(check, 20, resolve); });
"""
FILL_CLIPBOARD = """
const [png, text] = arguments;
const parts = Object.entries({ "image/png": png && Uint8Array.from(png), "text/plain": text });
const blobs = parts.filter(([, data]) => data).map(([type, data]) => [type, new Blob([data], { type })]);
return navigator.clipboard.write([new ClipboardItem(Object.fromEntries(blobs))]);
"""
CONTROL = "\ue009"
DOWN = "\ue015"


class Browser:
    def __init__(self, driver, downloads):
        self._driver = driver
        self._downloads = downloads
        self.run = driver.execute_script
        self.screenshot = driver.get_screenshot_as_png
        self._send = driver.execute_cdp_cmd
        driver.set_script_timeout(WAIT_SECONDS)

    def emulate(self, *, language="en-US", width=1280, height=900, scheme="light"):
        send = self._send
        send("Emulation.setUserAgentOverride", {"userAgent": "Chromium", "acceptLanguage": language})
        send("Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]})
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        send("Emulation.setDeviceMetricsOverride", size)

    def visit(self, url, key=None):
        """With `key`, as a user who has entered it before."""
        if not self.address.startswith(url):
            self._driver.get(f"{url}/web/icon.svg")
        self.run("sessionStorage.setItem('mmserve-api-key', arguments[0])", key or "")
        self._driver.get(url)
        self.wait("shownText('#about, #error')")

    def reload(self):
        self._driver.refresh()

    @property
    def address(self):
        return self._driver.current_url

    @contextmanager
    def offline(self):
        """Every request fails, as it does while the server is down."""
        self._send("Network.enable", {})
        self._send("Network.setBlockedURLs", {"urls": ["*/v1/*"]})
        try:
            yield
        finally:
            self._send("Network.setBlockedURLs", {"urls": []})
            self._send("Network.disable", {})

    def let_time_pass(self, seconds):
        self.run(
            "const now = performance.now.bind(performance); performance.now = () => now() + arguments[0]",
            1000 * seconds,
        )

    def find(self, selector):
        return self._driver.find_element("css selector", selector)

    def find_all(self, selector):
        return self._driver.find_elements("css selector", selector)

    def texts(self, selector):
        return [each.text for each in self.find_all(selector)]

    def wait_for(self, selector, text):
        self.wait("shownText(args[0]).includes(args[1])", selector, text)

    def wait(self, condition, *args):
        """`condition` is JavaScript."""
        from selenium.common import TimeoutException

        try:
            self.run("const args = arguments;" + WAIT % condition, *args)
        except TimeoutException:
            raise AssertionError(f"{condition} {args} is false of: {self.find('body').text}") from None

    @property
    def focused(self):
        return self._driver.switch_to.active_element

    def press(self, keys):
        self._actions().send_keys(keys).perform()

    def point_at(self, selector):
        self._actions().move_to_element(self.find(selector)).perform()

    def choose(self, path):
        self.find("#file").send_keys(str(path))

    def drop(self, path):
        data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
        for step in ("dragEnter", "dragOver", "drop"):
            self._send("Input.dispatchDragEvent", {"type": step, "x": 100, "y": 100, "data": data})

    def paste(self, *, png=None, text=None):
        """By way of the real clipboard."""
        self._send(
            "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
        )
        self.run(FILL_CLIPBOARD, png and list(png), text)
        self._actions().key_down(CONTROL).send_keys("v").key_up(CONTROL).perform()

    def parse(self, path):
        """Until its job has ended."""
        before = self.address
        self.choose(path)
        self.wait("location.href !== args[0] && shownText('#remove')", before)

    def confirm(self):
        self._driver.switch_to.alert.accept()

    def download(self, kind, name):
        self.find(f"[data-download={kind}]").click()
        wait_until((self._downloads / name).exists, WAIT_SECONDS)
        return self._downloads / name

    def copy(self, kind):
        """Presses the button, and pastes what it copied."""
        self.run("document.getElementById('toast').replaceChildren()")
        self.find(f"[data-copy={kind}]").click()
        self.wait("shownText('#toast')")
        field = self.run("return document.body.appendChild(document.createElement('textarea'))")
        field.send_keys(CONTROL + "v")
        return field.get_property("value")

    def script_errors(self):
        """Since the last call. They include what the content security policy has refused."""
        return [entry for entry in self._driver.get_log("browser") if entry["source"] != "network"]

    def _actions(self):
        from selenium.webdriver import ActionChains

        return ActionChains(self._driver, duration=0)


@contextmanager
def open_browser(downloads):
    from selenium import webdriver

    driver_path = shutil.which("chromedriver")  # without a path, Selenium would download a driver
    assert driver_path, "install chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    for flag in FLAGS:
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        yield Browser(driver, downloads)
