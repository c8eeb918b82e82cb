"""The texts of the language suite."""

PROMPT, ANSWER = "The Eiffel Tower is in", " Paris, France"
PAIR = ["capital of France", "Paris is in France"]
QUESTION = ["Who won", "Spain beat Italy today"]

TEMPLATE, SENTENCES_ANSWER = "Notes: {}\nQuestion: Where does Maria live?\nAnswer: She lives in", " Lisbon, Portugal"
SENTENCES = [
    "Maria was born in Madrid and studied chemistry there for five years.",
    "Her brother Pablo still runs the family bakery near the old market.",
    "After her degree she took a job at a small laboratory in Berlin.",
    "The winters in Germany were too long and too dark for her taste.",
    "Last spring she moved to Lisbon and rented a flat by the river.",
    "She now teaches at a school and cycles to work every morning.",
    "At weekends she often takes the train to visit friends in Porto.",
    "Next year she hopes to travel through Japan for a whole month.",
]

QUERY = "why do leaves on trees change colour in the autumn"
PASSAGE = (
    "Leaves are green in summer because they are full of chlorophyll which captures sunlight and helps the tree make "
    "sugar from water and air When the days grow shorter and the nights turn cold the tree stops making this pigment "
    "and begins to break it down so that it can store the nutrients in its roots for the winter As the green fades "
    "yellow and orange pigments that were there all along become visible Some maples also make new red pigments from "
    "sugar trapped in the leaf which is why bright days and cool nights bring the most vivid colour"
)
