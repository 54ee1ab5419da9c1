"""One file a method, named in `recipe.STEPS`. Each has:

Settings                   a frozen dataclass: the keys that a recipe may set
NEEDS, CREDIT              what it uses (see `Recipe.needs`), and whose method it is
check(job, settings)       refuses bad input before the long work
tensors(source, settings)  the parameters that it may change
run(subject, settings)     the edit, as an `Outcome`
"""
