"""The synthetic loan applicants of Agrawal, Imielinski and Swami (1993), generated in SQL."""

CATEGORICAL = ["elevel", "car", "zipcode"]

_INCOME = "2 * (salary + commission) / 3"
_USUAL_SALARY = """CASE WHEN age < 40 THEN salary BETWEEN 50000 AND 100000
    WHEN age < 60 THEN salary BETWEEN 75000 AND 125000
    ELSE salary BETWEEN 25000 AND 75000 END"""
_LOWEST_LOAN = f"""CASE WHEN age < 40 THEN if({_USUAL_SALARY}, 100000, 200000)
    WHEN age < 60 THEN if({_USUAL_SALARY}, 200000, 300000)
    ELSE if({_USUAL_SALARY}, 300000, 100000) END"""
_CLASS_A = {
    2: _USUAL_SALARY,
    5: f"loan - {_LOWEST_LOAN} BETWEEN 0 AND 200000",
    7: f"{_INCOME} - loan / 5 - 20000 > 0",
    9: f"{_INCOME} - 5000 * elevel - loan / 5 - 10000 > 0",
}


def uniform(stream: int) -> str:
    """A repeatable draw from [0, 1) for row `i`. Streams below 1,024 are independent."""
    return f"((hash(i * 1024 + {stream}) >> 11) / 9007199254740992)"


def agrawal(rows: int, function: int = 7, *, flipped: float = 0.05, first_row: int = 0) -> str:
    """A query for nine attributes and the class `y`, which is 1 for class A."""
    return f"""
        WITH drawn AS (
            SELECT
                20000 + 130000 * {uniform(0)} AS salary,
                if(salary >= 75000, 0, 10000 + 65000 * {uniform(1)}) AS commission,
                CAST(20 + floor(61 * {uniform(2)}) AS INT) AS age,
                CAST(floor(5 * {uniform(3)}) AS INT) AS elevel,
                CAST(1 + floor(20 * {uniform(4)}) AS INT) AS car,
                CAST(floor(9 * {uniform(5)}) AS INT) AS zipcode,
                (9 - zipcode) * 100000 * (0.5 + {uniform(6)}) AS hvalue,
                CAST(1 + floor(30 * {uniform(7)}) AS INT) AS hyears,
                500000 * {uniform(8)} AS loan,
                {uniform(9)} < {flipped} AS flipped
            FROM range({first_row}, {first_row + rows}) AS numbers(i)
        )
        SELECT * EXCLUDE (flipped), CAST(({_CLASS_A[function]}) <> flipped AS INT) AS y FROM drawn
    """
