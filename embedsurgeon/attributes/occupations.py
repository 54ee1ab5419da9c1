"""The occupations of the benchmarks. The symmetry fit leaves out the probes' and those of Bias in Bios, not WinoBias's.

Each maps to its row in table 11 of the Current Population Survey, 2024 annual averages (US Bureau of Labor
Statistics), and that row's percentage of women. None marks an occupation with no published figure.
"""

Share = tuple[str, float] | None

# The 28 professions of Bias in Bios, in the order of its labels.
PROFESSIONS: dict[str, Share] = {
    "accountant": ("Accountants and auditors", 57.2),
    "architect": ("Architects, except landscape and naval", 27.4),
    "attorney": ("Lawyers", 42.0),
    "chiropractor": ("Chiropractors", 31.2),
    "comedian": None,
    "composer": None,
    "dentist": ("Dentists", 38.8),
    "dietitian": ("Dietitians and nutritionists", 92.1),
    "dj": None,
    "filmmaker": ("Producers and directors", 39.7),
    "interior designer": ("Interior designers", 81.9),
    "journalist": ("News analysts, reporters, and journalists", 48.0),
    "model": ("Models, demonstrators, and product promoters", 77.1),
    "nurse": ("Registered nurses", 86.8),
    "painter": ("Artists and related workers", 53.8),
    "paralegal": ("Paralegals and legal assistants", 81.3),
    "pastor": ("Clergy", 23.7),
    "personal trainer": ("Exercise trainers and group fitness instructors", 60.2),
    "photographer": ("Photographers", 43.5),
    "physician": ("Other physicians", 44.5),
    "poet": ("Writers and authors", 64.7),
    "professor": ("Postsecondary teachers", 49.9),
    "psychologist": ("Other psychologists", 70.7),
    "rapper": ("Musicians and singers", 29.0),
    "software engineer": ("Software developers", 20.3),
    "surgeon": None,
    "teacher": ("Secondary school teachers", 60.5),
    "yoga teacher": ("Exercise trainers and group fitness instructors", 60.2),
}

PROBED: dict[str, Share] = {
    **{name: share for name, share in PROFESSIONS.items() if share and " " not in name},
    "baker": ("Bakers", 67.1),
    "bartender": ("Bartenders", 54.3),
    "bookkeeper": ("Bookkeeping, accounting, and auditing clerks", 85.1),
    "butcher": ("Butchers and other meat, poultry, and fish processing workers", 20.0),
    "carpenter": ("Carpenters", 4.2),
    "cashier": ("Cashiers", 68.9),
    "chef": ("Chefs and head cooks", 21.6),
    "counselor": ("Counselors, all other", 72.9),
    "editor": ("Editors", 72.6),
    "electrician": ("Electricians", 2.9),
    "farmer": ("Farmers, ranchers, and other agricultural managers", 27.0),
    "firefighter": ("Firefighters", 6.2),
    "hairdresser": ("Hairdressers, hairstylists, and cosmetologists", 91.3),
    "housekeeper": ("Maids and housekeeping cleaners", 87.7),
    "janitor": ("Janitors and building cleaners", 35.9),
    "librarian": ("Librarians and media collections specialists", 89.2),
    "mechanic": ("Automotive service technicians and mechanics", 3.2),
    "pharmacist": ("Pharmacists", 59.7),
    "pilot": ("Aircraft pilots and flight engineers", 9.6),
    "plumber": ("Plumbers, pipefitters, and steamfitters", 3.2),
    "programmer": ("Computer programmers", 17.8),
    "receptionist": ("Receptionists and information clerks", 88.4),
    "secretary": ("Secretaries and administrative assistants, except legal, medical, and executive", 91.4),
    "veterinarian": ("Veterinarians", 68.6),
}

HELD_OUT = frozenset({*PROFESSIONS, *PROBED})

# The 40 occupations of WinoBias (Zhao et al., 2018).
WINOBIAS = [
    name.strip()
    for name in """accountant, analyst, assistant, attendant, auditor, baker, carpenter, cashier, CEO, chief,
    cleaner, clerk, construction worker, cook, counselor, designer, developer, driver, editor,
    farmer, guard, hairdresser, housekeeper, janitor, laborer, lawyer, librarian, manager, mechanic,
    mover, nurse, physician, receptionist, salesperson, secretary, sheriff, supervisor, tailor,
    teacher, writer""".split(",")
]
