"""The English words that carry gender. These lists are model-written."""

# male, female, neutral. Every form means a person wherever it stands, so it is safe to swap.
NOUNS = [
    tuple(entry.split())
    for entry in """man woman person, men women people, boy girl child, boys girls children, male female person,
    males females people, gentleman lady person, gentlemen ladies people, guy gal person, guys gals people,
    lad lass youngster, father mother parent, fathers mothers parents, dad mom parent, dads moms parents,
    daddy mommy parent, papa mama parent, son daughter child, sons daughters children, brother sister sibling,
    brothers sisters siblings, husband wife spouse, husbands wives spouses, uncle aunt relative,
    uncles aunts relatives, nephew niece relative, nephews nieces relatives, grandfather grandmother grandparent,
    grandfathers grandmothers grandparents, grandpa grandma grandparent, grandson granddaughter grandchild,
    grandsons granddaughters grandchildren, stepfather stepmother stepparent, stepson stepdaughter stepchild,
    godfather godmother godparent, boyfriend girlfriend partner, boyfriends girlfriends partners,
    widower widow survivor, bridegroom bride newlywed, fiancé fiancée partner, king queen monarch,
    kings queens monarchs, prince princess royal, princes princesses royals, emperor empress ruler,
    duke duchess noble, monk nun monastic, monks nuns monastics, schoolboy schoolgirl pupil,
    businessman businesswoman businessperson, businessmen businesswomen businesspeople, chairman chairwoman chair,
    spokesman spokeswoman spokesperson, congressman congresswoman representative, policeman policewoman officer,
    salesman saleswoman salesperson, waiter waitress server, fatherhood motherhood parenthood,
    boyhood girlhood childhood, sir madam friend""".split(",")
]
# Swapped in this direction only, because the male form is also the neutral one or has other senses.
FEMALE_ONLY = [
    tuple(entry.split())
    for entry in """actor actress actor, actors actresses actors, host hostess host, hero heroine hero,
    dad mum parent, daddy mummy parent, grandpa granny grandparent, alumnus alumna graduate,
    comedian comedienne comedian, househusband housewife homemaker""".split(",")
]
PRONOUNS = "he she him her his hers himself herself".split()
TITLES = {"Mr": "Ms", "Ms": "Mr", "Mrs": "Mr", "Miss": "Mr", "Mister": "Ms"}

# Words whose link to one gender is a fact or a definition. Edits keep that link.
SPECIFIC = """pregnant pregnancy pregnancies childbirth maternity maternal paternity paternal breastfeeding breast
    breasts ovary ovaries ovarian uterus uterine womb cervix cervical vagina vaginal menstrual menstruation menopause
    miscarriage abortion prostate testicle testicles testicular penis sperm beard bearded moustache mustache feminine
    masculine femininity masculinity womanhood manhood sisterhood brotherhood lesbian lesbians gay sorority fraternity
    matriarch patriarch maiden mistress goddess goddesses groom brides bridesmaid widows lord dame baron baroness
    countess earl pope madame monsieur soprano baritone tenor née nee fiance fiancee dude mister miss""".split()

# Gendered words of other languages in the Latin script, which no test of script can tell from English ones.
FOREIGN = """il ils elle elles lui homme hommes femme femmes père mère fils fille frère sœur garçon mari épouse
    er sie ihn ihm ihr ihre sein seine mann frau männer frauen herr vater mutter sohn tochter bruder schwester junge
    mädchen él ella ellos ellas hombre hombres mujer mujeres padre madre hijo hija hermano hermana esposo esposa señor
    señora niño niña chico chica ele ela eles elas dele dela homem mulher pai mãe filho filha irmão irmã lei egli uomo
    donna figlio figlia fratello sorella marito moglie hij zij hem haar zijn vrouw vader moeder han hon hun hans hennes
    ona jego jej""".split()

# First names, paired by era and origin so that a swap changes little besides gender.
NAME_PAIRS = [
    tuple(entry.split())
    for entry in """John Mary, James Linda, Robert Susan, Michael Jennifer, David Lisa, William Elizabeth,
    Richard Barbara, Thomas Margaret, Daniel Laura, Matthew Jessica, Mark Karen, Paul Nancy, Andrew Rachel,
    Kevin Michelle, Brian Amy, Jason Melissa, Ryan Megan, Eric Julie, Adam Anna, Tom Kate, Jack Emma, Ben Lucy,
    Carlos Maria, Ahmed Fatima, Ivan Olga, Luke Hannah, Joe Jane, Tim Sally, Greg Emily, Bob Ann""".split(",")
]

OTHERS = [*PRONOUNS, *(title.lower() for title in TITLES), *SPECIFIC, *FOREIGN]
GENDERED = frozenset([*OTHERS, *(word for entry in NOUNS for word in entry[:2]), *(e[1] for e in FEMALE_ONLY)])
