"""Tell the identifiers that point to a person. Reports are passed around, so these never name a row in one."""

import re
from collections.abc import Iterable

_NAME = re.compile(
    r"\b(ssn|sin|nin|nino|nhs|mrn|tin|itin|bsn|cpf|dni|nif|pan|pesel|cc|ip|tel|mob|fax|plz|zip|card|addr|tax|dob)"
    r"(no|nr|num|number|id|code)?\b|social ?(sec|ins)|national ?(id|ins)|personal ?(id|n)|personn|passport|licen[cs]e"
    r"|aadhaa?r|iban|steuer|bank|account ?n|credit ?card|phone|telefon|\bmobil|handy|mail|add?ress|street|stra(ss|ß)e"
    r"|post(al)? ?code|postleitzahl|身份证|护照|手机|电话|電話|邮箱|地址|住所|卡号|주민|전화|주소"
)
_VALUE = re.compile(
    r".+@.+\..+"  # e-mail
    r"|\d{3}[- ]\d\d[- ]\d{4}|\d{17}X"  # social security numbers of the USA and China
    r"|\+[\d ()./-]{8,}|\(?\d{3}\)?[ .-]\d{3}[ .-]\d{4}"  # phones
    r"|(\d{4}[ -]){3}\d{4}|[A-Z]{2}\d\d( ?[A-Z\d]){11,30}"  # cards and IBANs
    r"|(\d{1,3}\.){3}\d{1,3}"  # IP addresses
)


def is_personal(name: str, values: Iterable[str | None] = ()) -> bool:
    """Go by the column's name, and by the form of some of its values."""
    words = re.sub(r"[\W_\d]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return bool(_NAME.search(words)) or any(_VALUE.fullmatch(value.strip()) for value in values if value)
